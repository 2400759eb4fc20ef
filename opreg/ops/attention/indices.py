"""The checks that read attention's index tensors. On the CPU they precede every call, so they use few torch calls."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from opreg.core.errors import InvalidInputError
from opreg.core.validation import FEW, need_range
from opreg.ops.attention.batch import PagedBatch
from opreg.ops.attention.shapes import first_bad_bound
from opreg.ops.kv_cache.shapes import CacheShape
from opreg.ops.kv_cache.spec import check_scale, check_scales
from opreg_reference.mask import Mask, part


def check_dense(query: Tensor, key: Tensor, cu_seqlens_q: Tensor | None, cu_seqlens_k: Tensor | None, **_: Any) -> None:
    if cu_seqlens_q is not None and cu_seqlens_k is not None:
        check_bounds("cu_seqlens_q", cu_seqlens_q, query.shape[0], latest_start=query.shape[0])
        check_bounds("cu_seqlens_k", cu_seqlens_k, key.shape[0], latest_start=key.shape[0])


def check_paged(query: Tensor, batch: PagedBatch, **options: Any) -> None:
    check_scales(options["k_scale"], options["v_scale"])
    check_scale("q_scale", options["q_scale"])
    cache, table = CacheShape.of_keys(options), batch.block_table
    sequences, width = table.shape
    if batch.cu_seqlens_q is not None:
        check_bounds("batch.cu_seqlens_q", batch.cu_seqlens_q, query.shape[0])
    if not sequences:
        return
    lengths = batch.kv_lens.tolist()
    longest, room = max(lengths), width * cache.block_size
    if longest > room or min(lengths) < 0:
        why = f"block_table has {width} blocks of {cache.block_size} for each sequence"
        need_range("batch.kv_lens", batch.kv_lens, 0, room, why)
    if (tree := options["tree_mask"]) is not None and (most := max(_query_counts(batch))) > tree.shape[1]:
        raise InvalidInputError(f"tree_mask has {tree.shape[1]} columns, but a sequence has {most} queries")
    if longest and not _all_exist(table, -(-longest // cache.block_size), cache.blocks):
        _check_seen_blocks(batch, lengths, cache, options)


def check_bounds(name: str, bounds: Tensor, rows: int, latest_start: int = 0) -> None:
    if (index := first_bad_bound(bounds, rows, latest_start)) is not None:
        end, start = int(bounds[index]), "0 or more" if latest_start else "0"
        raise InvalidInputError(f"{name}[{index}] is {end}, but {name} must rise from {start} to at most {rows}")


def _query_counts(batch: PagedBatch) -> list[int]:
    if batch.cu_seqlens_q is None:
        return [1] * len(batch.kv_lens)
    return [stop - start for start, stop in pairwise(batch.cu_seqlens_q.tolist())]


def _all_exist(table: Tensor, columns: int, blocks: int) -> bool:
    """Whether the first `columns` columns name only blocks of the cache."""
    if table.numel() <= FEW:
        return all(0 <= block < blocks for row in table.tolist() for block in row[:columns])
    least, most = torch.aminmax(table[:, :columns])
    return int(least) >= 0 and int(most) < blocks


def _check_seen_blocks(batch: PagedBatch, lengths: list[int], cache: CacheShape, options: dict[str, Any]) -> None:
    """An entry may hold anything if no query sees a key of its block."""
    size, window, masks = cache.block_size, options["window"], (options["key_range"], options["tree_mask"])
    width, why = -(-max(lengths) // size), f"the cache has {cache.blocks} blocks"
    entries = batch.block_table[:, :width].to("cpu", copy=True).numpy()  # a copy, since NumPy forbids a later resize
    is_missing = ((entries < 0) | (entries >= cache.blocks)).tobytes()  # the quickest to search in parts
    end = 0
    for i, (queries, keys) in enumerate(zip(_query_counts(batch), lengths, strict=True)):
        end += queries
        first = 0 if window is None else max(0, keys - queries - window + 1) // size
        if queries and is_missing.find(True, i * width + first, i * width + -(-keys // size)) >= 0:
            own = (part(rows, slice(end - queries, end)) for rows in masks)  # which may yet hide the block
            seen = Mask(queries, keys, batch.kv_lens.device, options["causal"], window, *own).seen_keys()
            need_range("batch.block_table", batch.block_table[i, seen.nonzero() // size], 0, cache.blocks - 1, why)
