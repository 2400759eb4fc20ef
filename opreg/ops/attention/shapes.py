"""The sizes of a dense or paged attention call."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from opreg.core.call import Call
from opreg.ops.kv_cache.shapes import CacheShape

MOST_KEYS = 2**30  # for kernels that count positions and rows in 32 bits


@dataclass(frozen=True)
class Extent:
    """What the metadata of a dense or paged call tells of its size."""

    sequences: int
    tokens: int  # of all sequences
    keys: int  # that a sequence has room for
    longest_query: int  # by the hint or, without one, if no sequence is empty
    longest_seen: int  # the most keys that a sequence's queries see, by the hint and the window
    kv_heads: int
    group: int  # query heads for each KV head
    head_size: int
    value_size: int
    block_size: int | None
    stored: torch.dtype

    @classmethod
    def of(cls, call: Call) -> "Extent":
        *lead, heads, head_size = call.query.shape
        tokens = math.prod(lead)
        if batch := call.arguments.get("batch"):
            value, lengths, (sequences, width) = call.value_cache, batch, batch.block_table.shape
            _, block_size, kv_heads, _ = CacheShape.of(value, call.layout)
            keys = width * block_size
        else:
            value, lengths, block_size = call.value, call, None
            keys, kv_heads, _ = value.shape[-3:]
            sequences = call.cu_seqlens_q.numel() - 1 if call.cu_seqlens_q else math.prod(lead[:-1])
        queries = tokens // max(sequences, 1)
        if lengths.cu_seqlens_q:
            queries = min(tokens, lengths.max_q_len or max(tokens - sequences + 1, 1))
        seen = min(keys, lengths.max_kv_len or keys, (call.window or keys) + queries)
        sizes = kv_heads, heads // kv_heads, head_size, value.shape[-1], block_size
        return cls(sequences, tokens, keys, queries, seen, *sizes, value.dtype)

    def excess(self) -> str | None:
        """Why a kernel that counts in 32 bits must decline."""
        if max(self.keys, self.tokens * self.kv_heads * self.group) > MOST_KEYS:
            return f"takes at most {MOST_KEYS} keys in a sequence, and as many query heads in a call"
        return None


def first_bad_bound(bounds: Tensor, rows: int) -> int | None:
    """Where `bounds` fail to rise from 0 to at most `rows`. This reads them on the host."""
    ends = bounds.tolist()
    return next((i for i, end in enumerate(ends) if not ((ends[i - 1] <= end <= rows) if i else end == 0)), None)
