"""The sizes of a dense or paged attention call."""

import math

import torch
from torch import Tensor

from opreg.core.call import Call
from opreg.ops.kv_cache.shapes import CacheShape
from opreg_reference.attention import result_dtype
from opreg_reference.formats import KvFormat

MOST_KEYS = 2**30  # for kernels that count positions and rows in 32 bits


def result_of(call: Call) -> torch.dtype:
    """The output's dtype, which differs from the call's if the query is float8."""
    out = call.arguments.get("out")
    return result_dtype(call.dtype, out.dtype if out else None)


class Extent:
    """What the metadata of a dense or paged call tells of its size.

    What takes a comparison is worked out only when asked for, since each narrows the calls that reuse a choice.
    """

    def __init__(self, call: Call) -> None:
        *lead, heads, head_size = call.query.shape
        self._call, self._lengths = call, call.arguments.get("batch") or call
        self.block_size: int | None = None  # None if the keys are not paged
        if batch := call.arguments.get("batch"):
            value, (sequences, width) = call.value_cache, batch.block_table.shape
            _, self.block_size, kv_heads, value_size = CacheShape.of_values(call.arguments)
            keys = width * self.block_size
        else:
            value = call.value
            keys, kv_heads, value_size = value.shape[-3:]
            sequences = call.cu_seqlens_q.numel() - 1 if call.cu_seqlens_q else math.prod(lead[:-1])
        self.sequences: int = sequences
        self.tokens: int = math.prod(lead)  # of all sequences
        self.keys: int = keys  # that a sequence has room for
        self.kv_heads: int = kv_heads
        self.group: int = heads // kv_heads  # query heads for each KV head
        self.head_size: int = head_size
        self.value_size: int = value_size
        self.stored: torch.dtype = value.dtype
        self.kv_format: KvFormat | None = call.arguments.get("kv_format")
        self.result: torch.dtype = result_of(call)

    @classmethod
    def of(cls, call: Call) -> "Extent":
        """Of a call of `attention`, `paged_attention` or `attention_backward`."""
        return cls(call)

    @property
    def longest_query(self) -> int:
        """By the hint or, without one, if no sequence is empty."""
        if self._lengths.cu_seqlens_q:
            return min(self.tokens, self._lengths.max_q_len or max(self.tokens - self.sequences + 1, 1))
        shape: tuple[int, ...] = self._call.query.shape
        queries = shape[-3] if self.block_size is None and len(shape) > 2 else 1
        return queries if self.sequences else 0

    @property
    def longest_seen(self) -> int:
        """The most keys that a sequence's queries see, by the hint and the window."""
        keys = min(self.keys, self._lengths.max_kv_len or self.keys)
        return keys if self._call.window is None else min(keys, self._call.window + self.longest_query)

    def excess(self) -> str | None:
        """Why a kernel that counts in 32 bits must decline."""
        if self.keys > MOST_KEYS or self.tokens * self.kv_heads * self.group > MOST_KEYS:
            return f"takes at most {MOST_KEYS} keys in a sequence, and as many query heads in a call"
        return None


def first_bad_bound(bounds: Tensor, rows: int, latest_start: int = 0) -> int | None:
    """Where `bounds` fail to rise from at most `latest_start` to at most `rows`. This reads them on the host."""
    ends = bounds.tolist()
    if not 0 <= ends[0] <= latest_start:
        return 0
    return next((i for i in range(1, len(ends)) if not ends[i - 1] <= ends[i] <= rows), None)
