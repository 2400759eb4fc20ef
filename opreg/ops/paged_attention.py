"""`paged_attention`."""

from typing import Any

import torch
from torch import Tensor

import opreg_reference
from opreg.batch import PagedBatch
from opreg.call import Call
from opreg.ops import attention, kv_cache
from opreg.ops.cases import paged_attention as cases
from opreg.spec import OpSpec
from opreg.validation import need, need_range, need_shape


def _validate(call: Call) -> None:
    batch = call.batch
    need_shape("query", call.query, "T", "Hq", "D")
    cache = kv_cache.validate_caches(call, "Hk", call.query.shape[-1], "Dv")
    attention.validate_options(call, cache.heads, call.value_cache.shape[-1])
    attention.validate_hints(max_q_len=batch.max_q_len, max_kv_len=batch.max_kv_len)
    attention.validate_indices("batch.block_table", batch.block_table, "B", "max_blocks")
    sequences = batch.block_table.shape[0]
    attention.validate_indices("batch.kv_lens", batch.kv_lens, sequences)
    if batch.cu_seqlens_q:
        attention.validate_indices("batch.cu_seqlens_q", batch.cu_seqlens_q, sequences + 1)
    else:
        needed = f"one token for each of the {sequences} sequences, or come with batch.cu_seqlens_q"
        need(call.query.shape[0] == sequences, "query", call.query, needed)


def _check_indices(
    query: Tensor, key_cache: Tensor, batch: PagedBatch, layout: str, window: int | None, **_: Any
) -> None:
    blocks, block_size = kv_cache.CacheShape.of(key_cache, layout)[:2]
    table, lengths = batch.block_table, batch.kv_lens.long()
    queries = torch.ones_like(lengths)
    if batch.cu_seqlens_q is not None:
        attention.check_bounds("batch.cu_seqlens_q", batch.cu_seqlens_q, query.shape[0])
        queries = batch.cu_seqlens_q.diff()
    room = f"block_table has {table.shape[1]} blocks of {block_size} for each sequence"
    need_range("batch.kv_lens", lengths, 0, table.shape[1] * block_size, room)
    starts = torch.arange(table.shape[1], device=table.device) * block_size
    is_seen = (starts < lengths[:, None]) & (queries > 0)[:, None]
    if window is not None:
        is_seen &= starts + block_size > (lengths - queries - window + 1)[:, None]
    need_range("batch.block_table", table[is_seen], 0, blocks - 1, f"the cache has {blocks} blocks")


PAGED_ATTENTION = OpSpec(
    "paged_attention",
    opreg_reference.paged_attention,
    primary="query",
    cases=cases.PAGED_ATTENTION,
    validate=_validate,
    check_indices=_check_indices,
    results=("out", "lse"),
    tolerance=attention.tolerance,
    required=("causal",),
    features={"value_size": kv_cache.caches_differ_in_size},
    workload=cases.workload,
    allocate=lambda query, value_cache, return_lse, **_: attention.allocate(query, value_cache, return_lse),
    head_dims=lambda arguments: attention.HEAD_DIMS | kv_cache.cache_head_dims(arguments),
    bundles={"batch": PagedBatch},
)
