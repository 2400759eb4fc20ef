"""Attention over a paged cache, planned once for each `PagedBatch` and set of options."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opreg import PagedBatch
from opreg.kit import MOST_KEYS, CacheShape
from opreg_flashinfer.planning import Result, Rows, Scoring, bounds_of, new_workspace, new_wrapper


@dataclass(frozen=True)
class Plan:
    rows: Rows
    parts: list[tuple[slice, Any]]  # a run of the computed rows, and the wrapper that was planned for it

    @classmethod
    def of(
        cls, kernel: str, query: Tensor, key_cache: Tensor, batch: PagedBatch, layout: str, scoring: Scoring
    ) -> "Plan":
        cache, heads = CacheShape.of(key_cache, layout), query.shape[1]
        table, keys = batch.block_table.cpu(), batch.kv_lens.cpu().long()
        bounds = torch.arange(len(query) + 1) if batch.cu_seqlens_q is None else batch.cu_seqlens_q.cpu().long()
        is_used = _used_blocks(table.shape[1], cache.block_size, keys, bounds.diff(), scoring.window)
        has_bad_block = (is_used & ((table < 0) | (table >= cache.blocks))).any(dim=1)
        is_invalid = has_bad_block | (keys < 0) | (keys > table.shape[1] * cache.block_size)
        rows = Rows.of(query, bounds, keys, is_invalid, scoring.causal)
        if not rows.counts.any():
            return cls(rows, [])
        blocks, workspace = is_used.sum(dim=1), new_workspace(query.device)
        parts, first_row = [], 0
        for sequences in _runs(rows.counts.nonzero()[:, 0], blocks * cache.block_size):
            counts = rows.counts[sequences]
            wrapper = new_wrapper("Paged", kernel, layout, workspace, counts, heads, cache.heads)
            wrapper.plan(
                bounds_of(counts),
                bounds_of(blocks[sequences]),
                table[sequences][is_used[sequences]].int(),
                ((keys[sequences] - 1) % cache.block_size + 1).int(),
                heads,
                cache.heads,
                cache.head_size,
                cache.block_size,
                causal=scoring.causal,
                q_data_type=query.dtype,
                kv_data_type=key_cache.dtype,
                **scoring.options(),
            )
            end = first_row + int(counts.sum())
            parts.append((slice(first_row, end), wrapper))
            first_row = end
        return cls(rows, parts)

    def attend(
        self,
        query: Tensor,
        caches: tuple[Tensor, Tensor],
        k_scale: float | None,
        v_scale: float | None,
        return_lse: bool,
    ) -> Result:
        def run(queries: Tensor, out: Tensor, lse: Tensor | None) -> None:
            for part, wrapper in self.parts:
                results = {} if lse is None else {"lse": lse[part], "return_lse": True, "lse_base": "ln"}
                wrapper.run(queries[part], caches, k_scale=k_scale, v_scale=v_scale, out=out[part], **results)

        return self.rows.fill(query, run, return_lse)


def _used_blocks(width: int, block_size: int, keys: Tensor, queries: Tensor, window: int | None) -> Tensor:
    """Bool [sequences, width]. Blocks before a window are left out, since their entries may be anything."""
    unseen = (keys - queries - window + 1).clamp(min=0) if window else torch.zeros_like(keys)
    starts = torch.arange(width) * block_size
    return (starts < keys[:, None]) & (starts + block_size > unseen[:, None])


def _runs(sequences: Tensor, slots: Tensor) -> tuple[Tensor, ...]:
    """`sequences` in runs whose blocks hold at most 2**31 slots, which FA2 counts in 32 bits. One run is usual."""
    before = slots[sequences].cumsum(0) - slots[sequences]
    _, lengths = torch.unique_consecutive(before // MOST_KEYS, return_counts=True)
    return sequences.split_with_sizes(lengths.tolist())
