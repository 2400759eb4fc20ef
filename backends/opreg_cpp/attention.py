"""`attention` and `paged_attention`: the calls that `cuda` shares, with the masks that only this kernel has."""

from collections.abc import Callable

from torch import Tensor, get_num_threads

from opreg import Call, PagedBatch, registry
from opreg.kit import Extent
from opreg_cpp import compiler, limits
from opreg_native import attention as native
from opreg_native.attention import AttentionKernel, Result, Scale


def declines(call: Call) -> str | None:
    return Extent.of(call).excess() or native.declines_scale(call) or limits.declines_sizes(native.defines(call))


def prepare(call: Call) -> AttentionKernel:
    return compiler.load(AttentionKernel, "attention/attention.cpp", native.defines(call), fuses=True)


def attention(
    kernel: AttentionKernel,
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
        _completed(kernel, key_range, None, alibi_slopes, batch_invariant),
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
    kernel: AttentionKernel,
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
) -> Result:
    return native.paged_attention(
        _completed(kernel, key_range, tree_mask, alibi_slopes, batch_invariant),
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
        k_scale=k_scale,
        v_scale=v_scale,
        return_lse=return_lse,
        out=out,
    )


def _completed(kernel: Callable[..., None], *masks: Tensor | bool | None) -> Callable[..., None]:
    """`kernel` with its optional arguments filled in."""
    return lambda *arguments: kernel(*arguments, get_num_threads(), None, None, *masks)


for function in (attention, paged_attention):
    registry.implement(
        function.__name__,
        backend="cpp",
        devices=["cpu"],
        features=["strided", "float8_cache", "value_size"],
        symbolic=True,
        declines=declines,
        prepare=prepare,
    )(function)
