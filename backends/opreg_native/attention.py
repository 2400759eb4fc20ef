"""`attention` and `paged_attention` as calls of one native kernel: see attention.h."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opreg import Call, PagedBatch, registry
from opreg.kit import MOST_KEYS, Extent, aligned, is_aligned
from opreg.kit.kernel import Kernel

Result = Tensor | tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Plan:
    kernel: Kernel
    others: Callable[[Tensor], Sequence[Any]]  # the backend's own arguments, given the query


def register(backend: str, device: str, **claims: Any) -> None:
    """Implement both operators. `prepare`, among the claims, returns a Plan."""
    for function in (attention, paged_attention):
        registry.implement(function.__name__, backend=backend, devices=[device], **claims)(function)


def defines(call: Call) -> dict[str, object]:
    extent = Extent.of(call)
    return {
        "dtype": call.dtype,
        "cache_dtype": extent.stored,
        "head_size": extent.head_size,
        "value_size": extent.value_size,
        "paged": extent.block_size is not None,
        "capped": bool(call.soft_cap),
    }


def attention(
    plan: Plan,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    soft_cap: float | None = None,
    causal: bool = False,
    window: int | None = None,
    scale: float | None = None,
    sinks: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_q_len: int | None = None,
    max_kv_len: int | None = None,
    return_lse: bool = False,
    out: Tensor | None = None,
) -> Result:
    lengths = cu_seqlens_q, cu_seqlens_k, None, None, False
    scoring = scale, soft_cap, causal, min(window or MOST_KEYS, MOST_KEYS), sinks, None, None
    return _run(plan, query, key, value, lengths + scoring, return_lse, out)


def paged_attention(
    plan: Plan,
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
    sinks: Tensor | None = None,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    return_lse: bool = False,
    out: Tensor | None = None,
) -> Result:
    lengths = batch.cu_seqlens_q, None, batch.kv_lens, batch.block_table, layout == "HND"
    scoring = scale, soft_cap, causal, min(window or MOST_KEYS, MOST_KEYS), sinks, k_scale, v_scale
    return _run(plan, query, key_cache, value_cache, lengths + scoring, return_lse, out)


def _run(
    plan: Plan, query: Tensor, key: Tensor, value: Tensor, rest: Sequence[Any], return_lse: bool, out: Tensor | None
) -> Result:
    rows = query.shape[:-1]
    result = out if out is not None and is_aligned(out) else query.new_empty(*rows, value.shape[-1])
    lse = query.new_empty(rows, dtype=torch.float32) if return_lse else None
    if query.numel():
        plan.kernel(aligned(query), aligned(key), aligned(value), result, lse, *rest, *plan.others(query))
    if out is not None and result is not out:
        result = out.copy_(result)
    return result if lse is None else (result, lse)
