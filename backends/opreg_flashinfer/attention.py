"""`attention`, on the single decode, single prefill and ragged kernels; and `merge_attention`."""

import math
from typing import Any

import torch
from torch import Tensor

from opreg import Call
from opreg.kit import Extent, aligned, first_bad_bound
from opreg_flashinfer import library, planning
from opreg_flashinfer.planning import Result, Rows

DECODE = "decode"
DECODE_GROUPS = (1, 2, 3, 4, 6, 8)  # the decode kernel has no others, and no strides
LN_2 = math.log(2)  # FlashInfer's lse is in base 2


def declines(call: Call) -> str | None:
    if call.cu_seqlens_q and call.capturing:
        return "plans packed sequences on the host, which a CUDA graph cannot"
    layout = library.declines_layout(call, call.query.shape[-1], "query", "key", "value")
    return layout or library.declines_size(call, "query", "key", "value") or planning.declines_options(call)


def prepare(call: Call) -> str:
    kernel, extent = planning.kernel_for(call), Extent.of(call)
    if call.cu_seqlens_q:
        planning.build_batch_module(call, kernel, call.dtype)
        return kernel
    variant = *[call.dtype] * 3, *[extent.head_size] * 2, 0, call.window is not None, bool(call.soft_cap)
    if (
        extent.longest_query == 1
        and extent.group in DECODE_GROUPS
        and all(t.is_contiguous() for t in call.tensors.values())
    ):
        library.flashinfer().decode.get_single_decode_module(*variant)
        return DECODE
    library.flashinfer().prefill.get_single_prefill_module(kernel, *variant, False, False)
    return kernel


def attention(
    kernel: str,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    soft_cap: float | None = None,
    causal: bool = False,
    window: int | None = None,
    scale: float | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_q_len: int | None = None,
    max_kv_len: int | None = None,
    return_lse: bool = False,
) -> Result:
    query, key, value = map(aligned, (query, key, value))
    options = planning.scoring(soft_cap, window, scale)
    if cu_seqlens_q is not None and cu_seqlens_k is not None:
        bounds = cu_seqlens_q.cpu().long(), cu_seqlens_k.cpu().long()
        return _packed(kernel, query, key, value, *bounds, causal, return_lse, options)
    if query.dim() == 4:
        out, lse = planning.keyless(query)
        for i, sequence in enumerate(zip(query, key, value, strict=True)):
            out[i], lse[i] = _single(kernel, *sequence, causal, window, True, options)
        return (out, lse) if return_lse else out
    rows = query if query.dim() == 3 else query[None]
    out, lse = _single(kernel, rows, key, value, causal, window, return_lse, options)
    return (out.view(query.shape), lse.view(query.shape[:-1])) if return_lse else out.view(query.shape)


def _single(
    kernel: str,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    causal: bool,
    window: int | None,
    return_lse: bool,
    options: dict[str, Any],
) -> tuple[Tensor, Any]:
    """One sequence. The kernels would read the keys before the window, and refuse rows without keys."""
    first_seen = max(0, len(key) - len(query) - window + 1) if window else 0
    key, value = key[first_seen:], value[first_seen:]
    if len(key) == 0 or len(query) == 0:
        return planning.keyless(query)
    if causal and len(query) > len(key):
        out, lse = planning.keyless(query)
        rows = slice(-len(key), None)
        out[rows], lse[rows] = _single(kernel, query[rows], key, value, causal, window, True, options)
        return out, lse
    if kernel == DECODE:
        result = library.flashinfer().single_decode_with_kv_cache(
            query[0], key, value, return_lse=return_lse, **options
        )
    else:
        result = library.flashinfer().single_prefill_with_kv_cache(
            query, key, value, causal=causal, backend=kernel, return_lse=return_lse, **options
        )
    return (result[0], result[1].mul_(LN_2)) if return_lse else (result, None)


def _packed(
    kernel: str,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    q_bounds: Tensor,
    k_bounds: Tensor,
    causal: bool,
    return_lse: bool,
    options: dict[str, Any],
) -> Result:
    keys = k_bounds.diff()
    is_sound = first_bad_bound(k_bounds, len(key)) is None
    rows = Rows.of(query, q_bounds, keys, keys < 0, causal) if is_sound else Rows.all_spoilt(query)

    def run(queries: Tensor, **results: Any) -> Any:
        wrapper = planning.new_wrapper("Ragged", query.device, "NHD", kernel)
        sizes = query.shape[1], key.shape[1], query.shape[2]
        wrapper.plan(
            planning.bounds_of(rows.counts), k_bounds.int(), *sizes, causal=causal, q_data_type=query.dtype, **options
        )
        used = slice(int(k_bounds[-1]))
        return wrapper.run(queries, key[used], value[used], **results)

    return rows.fill(query, run, return_lse)


def declines_merge(call: Call) -> str | None:
    return library.declines_layout(call, call.out_a.shape[-1]) or library.declines_size(call, "out_a")


def merge_attention(
    flashinfer: Any, out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor
) -> tuple[Tensor, Tensor]:
    def state(out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor]:
        """One head a token, since a block has a limit on heads; and no NaN in a part without keys."""
        rows = out.masked_fill((lse == -torch.inf)[..., None], 0).contiguous()
        return rows.view(-1, 1, out.shape[-1]), (lse / LN_2).contiguous().view(-1, 1)

    if out_a.numel() == 0:
        return planning.keyless(out_a)
    out, lse = flashinfer.merge_state(*state(out_a, lse_a), *state(out_b, lse_b))
    return out.view(out_a.shape), lse.mul_(LN_2).view(lse_a.shape)
