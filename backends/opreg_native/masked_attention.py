"""`attention` and `paged_attention` with all their masks, for the native kernels that have them."""

from collections.abc import Callable

from torch import Tensor

from opreg import PagedBatch
from opreg_native import attention as native
from opreg_native.attention import AttentionKernel, Result, Scale

# Takes the kernel's last four arguments, the masks, and returns the kernel with all its optional ones filled in.
WithMasks = Callable[[Tensor | None, Tensor | None, Tensor | None, bool], AttentionKernel]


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
    return native.attention(
        with_masks(key_range, None, alibi_slopes, batch_invariant),
        query,
        key,
        value,
        soft_cap=soft_cap,
        causal=causal,
        window=window,
        scale=scale,
        sinks=sinks,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        return_lse=return_lse,
        out=out,
    )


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
) -> Result:
    return native.paged_attention(
        with_masks(key_range, tree_mask, alibi_slopes, batch_invariant),
        query,
        key_cache,
        value_cache,
        batch,
        layout=layout,
        soft_cap=soft_cap,
        causal=causal,
        window=window,
        scale=scale,
        sinks=sinks,
        q_scale=q_scale,
        k_scale=k_scale,
        v_scale=v_scale,
        return_lse=return_lse,
        out=out,
    )
