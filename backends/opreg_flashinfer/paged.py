"""`paged_attention`, planned once for each `PagedBatch` and set of options."""

from typing import Any

import torch
from torch import Tensor

from opreg import Call, PagedBatch
from opreg.kit import CacheShape, TensorInfo
from opreg_flashinfer import library, planning
from opreg_flashinfer.planning import Result, Rows


def declines(call: Call) -> str | None:
    if isinstance(call.k_scale, TensorInfo) or isinstance(call.v_scale, TensorInfo):
        return "takes k_scale and v_scale as numbers, not as tensors"
    if call.key_cache.strides != call.value_cache.strides:
        return "needs both caches to have the same strides"
    layout = library.declines_layout(call, call.query.shape[-1], "query", "key_cache", "value_cache")
    return layout or library.declines_size(call, "query", "key_cache") or planning.declines_options(call)


def prepare(call: Call) -> str:
    kernel = planning.kernel_for(call)
    planning.build_batch_module(call, kernel, call.key_cache.dtype)
    return kernel


def paged_attention(
    kernel: str,
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    batch: PagedBatch,
    *,
    layout: str = "NHD",
    soft_cap: float | None = None,
    causal: bool = True,
    window: int | None = None,
    scale: float | None = None,
    k_scale: float | None = None,
    v_scale: float | None = None,
    return_lse: bool = False,
) -> Result:
    key = (
        "flashinfer",
        kernel,
        query.shape,
        query.dtype,
        key_cache.shape,
        key_cache.dtype,
        layout,
        soft_cap,
        causal,
        window,
        scale,
    )
    if key not in batch.plans:
        options = planning.scoring(soft_cap, window, scale)
        batch.plans[key] = _plan(kernel, query, key_cache, batch, layout, causal, window, options)
    rows, wrapper = batch.plans[key]
    caches = library.aligned_pair(key_cache, value_cache)

    def run(queries: Tensor, **results: Any) -> Any:
        return wrapper.run(queries, caches, k_scale=k_scale, v_scale=v_scale, **results)

    result: Result = rows.fill(query, run, return_lse)
    return result


def _plan(
    kernel: str,
    query: Tensor,
    key_cache: Tensor,
    batch: PagedBatch,
    layout: str,
    causal: bool,
    window: int | None,
    options: dict[str, Any],
) -> tuple[Rows, Any]:
    """Blocks before a window are left out, since their entries may be anything."""
    cache = CacheShape.of(key_cache, layout)
    table, keys = batch.block_table.cpu(), batch.kv_lens.cpu().long()
    bounds = torch.arange(len(query) + 1) if batch.cu_seqlens_q is None else batch.cu_seqlens_q.cpu().long()
    unseen = (keys - bounds.diff() - window + 1).clamp(min=0) if window else torch.zeros_like(keys)
    starts = torch.arange(table.shape[1]) * cache.block_size
    is_used = (starts < keys[:, None]) & (starts + cache.block_size > unseen[:, None])
    has_bad_block = (is_used & ((table < 0) | (table >= cache.blocks))).any(dim=1)
    is_spoilt = has_bad_block | (keys < 0) | (keys > table.shape[1] * cache.block_size)
    rows = Rows.of(query, bounds, keys, is_spoilt, causal)
    if not (is_live := rows.counts > 0).any():
        return rows, None
    wrapper = planning.new_wrapper("Paged", query.device, layout, kernel)
    wrapper.plan(
        planning.bounds_of(rows.counts[is_live]),
        planning.bounds_of(is_used[is_live].sum(dim=1)),
        table[is_used & is_live[:, None]].int(),
        ((keys[is_live] - 1) % cache.block_size + 1).int(),
        query.shape[1],
        cache.heads,
        cache.head_size,
        cache.block_size,
        causal=causal,
        q_data_type=query.dtype,
        kv_data_type=key_cache.dtype,
        **options,
    )
    return rows, wrapper
