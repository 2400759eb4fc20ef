"""`attention` and `paged_attention` as calls of a native kernel."""

import math
from collections.abc import Callable
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from opreg import Call, PagedBatch
from opreg.kit import MOST_KEYS, Extent, KvFormat, aligned, is_aligned
from opreg_native import formats
from opreg_reference.attention import result_dtype
from opreg_reference.formats import FORMATS

Result = Tensor | tuple[Tensor, Tensor]
Scale = float | Tensor | None

FLOAT8_QUERY = torch.float8_e4m3fn
LARGEST_SCALE = 2.0**100  # leaves q.k a range of 1e8 before a score overflows float32


class AttentionKernel(Protocol):
    def __call__(
        self,
        query: Tensor,
        key: Tensor,  # or the cache of keys
        value: Tensor,
        out: Tensor,
        lse: Tensor | None,
        cu_seqlens_q: Tensor | None,
        cu_seqlens_k: Tensor | None,
        kv_lens: Tensor | None,
        block_table: Tensor | None,
        heads_first: bool,
        scale: float | None,
        soft_cap: float | None,
        causal: bool,
        window: int,  # at most MOST_KEYS, which hides no key
        sinks: Tensor | None,
        q_scale: Scale,
        k_scale: Scale,
        v_scale: Scale,
        # A backend's `prepare` adds those of the rest that it needs.
        threads: int = 1,  # of the CPU
        workspace: Tensor | None = None,
        key_range: Tensor | None = None,
        tree_mask: Tensor | None = None,
        alibi_slopes: Tensor | None = None,
        batch_invariant: bool = False,
        leaves_out: bool = False,  # the sequences whose length is kLeftOut
        prefix_plan: Tensor | None = None,
        job_record: Tensor | None = None,
        makes_plans: bool = False,  # writes those two, and otherwise reads them
        prefix_slots: Tensor | None = None,
        /,
    ) -> None: ...


# Takes the masks, from `key_range` to `batch_invariant`, and returns the kernel with its optional arguments filled in.
WithMasks = Callable[[Tensor | None, Tensor | None, Tensor | None, bool], AttentionKernel]


class NeedsBatch(partial[None]):
    """An `AttentionKernel` that takes the call's `PagedBatch` before its other arguments."""


def score_scale(call: Call) -> float:
    """The scale, or 1 for the default, times those of `q_scale` and `k_scale` that are numbers."""
    factors = (call.arguments.get(name) for name in ("q_scale", "k_scale"))
    return math.prod([float(call.scale or 1), *(factor for factor in factors if isinstance(factor, int | float))])


def declines_scale(call: Call) -> str | None:
    if abs(score_scale(call)) > LARGEST_SCALE:
        return "keeps scores in float32, which a scale (times q_scale and k_scale) beyond 2**100 would overflow"
    return None


def cache_alignment(call: Call) -> int:
    """Of each row. A header for each makes a packed block a multiple of 16 bytes only if it has a multiple of 4."""
    if not call.arguments.get("kv_format"):
        return 16
    strides = *call.key_cache.strides[:2], *call.value_cache.strides[:2]
    return 4 if call.key_cache.shape[2] % 4 or any(stride % 16 for stride in strides) else 16


def defines(call: Call) -> dict[str, object]:
    """The macros of a build. Counts of tokens, heads and keys are not among them."""
    extent = Extent.of(call)
    return {
        "dtype": extent.result,
        "query_dtype": call.dtype,
        **formats.defines(extent.stored, extent.kv_format, cache_alignment(call)),
        "head_size": int(extent.head_size),
        "value_size": int(extent.value_size),
        "paged": extent.block_size is not None,
        "capped": bool(call.soft_cap),
    }


def attention(
    with_masks: WithMasks,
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
    key_range: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    batch_invariant: bool = False,
) -> Result:
    result, lse = _allocate(query, value.shape[-1], return_lse, out)
    with_masks(key_range, None, alibi_slopes, batch_invariant)(
        aligned(query),
        aligned(key),
        aligned(value),
        result,
        lse,
        cu_seqlens_q,
        cu_seqlens_k,
        None,
        None,
        False,
        scale and float(scale),
        soft_cap and float(soft_cap),
        causal,
        MOST_KEYS if window is None else min(window, MOST_KEYS),
        sinks,
        None,
        None,
        None,
    )
    return _deliver(result, lse, out)


def paged_attention(
    with_masks: WithMasks,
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
    k_scale: Scale = None,
    v_scale: Scale = None,
    return_lse: bool = False,
    out: Tensor | None = None,
    key_range: Tensor | None = None,
    tree_mask: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    batch_invariant: bool = False,
    q_scale: Scale = None,
    kv_format: KvFormat | None = None,
) -> Result:
    value_size, alignment = value_cache.shape[-1], 16
    if kv_format:
        value_size, layout = FORMATS[kv_format].values.size_of(value_cache.shape), "HND"
        alignment = 4 if key_cache.shape[2] % 4 else 16
    result, lse = _allocate(query, value_size, return_lse, out)
    kernel = with_masks(key_range, tree_mask, alibi_slopes, batch_invariant)
    if type(kernel) is NeedsBatch:
        kernel = partial(kernel, batch)
    kernel(
        aligned(query),
        aligned(key_cache, alignment),
        aligned(value_cache, alignment),
        result,
        lse,
        batch.cu_seqlens_q,
        None,
        batch.kv_lens,
        batch.block_table,
        layout == "HND",
        scale and float(scale),
        soft_cap and float(soft_cap),
        causal,
        MOST_KEYS if window is None else min(window, MOST_KEYS),
        sinks,
        q_scale,
        k_scale,
        v_scale,
    )
    return _deliver(result, lse, out)


def _allocate(query: Tensor, value_size: int, return_lse: bool, out: Tensor | None) -> tuple[Tensor, Tensor | None]:
    if out is None or not is_aligned(out):
        out = query.new_empty(
            *query.shape[:-1], value_size, dtype=result_dtype(query.dtype, out if out is None else out.dtype)
        )
    return out, query.new_empty(query.shape[:-1], dtype=torch.float32) if return_lse else None


def _deliver(result: Tensor, lse: Tensor | None, out: Tensor | None) -> Result:
    if out is not None and result is not out:
        result = out.copy_(result)
    return result if lse is None else (result, lse)
