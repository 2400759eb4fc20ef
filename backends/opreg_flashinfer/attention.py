"""`attention`, `paged_attention` and `merge_attention`: what each declines, and which of FlashInfer's kernels runs."""

from typing import Any

import torch
from torch import Tensor

from opreg import Call, PagedBatch, registry
from opreg.kit import MOST_KEYS, Extent, TensorInfo, aligned, gpu_of
from opreg_flashinfer import library, packed, paged, single
from opreg_flashinfer.planning import DECODE, FA2, FA3, Result, Scoring, keyless

DECODE_GROUPS = (1, 2, 3, 4, 6, 8)  # the decode kernel has no other GQA groups, and no strides
LONGEST_SHORT_QUERY = 128  # FA3 never splits the keys, so short queries leave it idle

# The kernels form scale / cap and cap * log2(e) in float32, where subnormals become 0. They also round a row's scaled
# maximum before they subtract it, which overflows the weights once scores pass about 2**24.
CAPS = 2.0**-60, 2.0**60
SCALES = 2.0**-60, 2.0**16


def _declines_attending(call: Call, *tensors: str) -> str | None:
    *_, heads, head_size = call.query.shape
    if Extent.of(call).keys > MOST_KEYS:
        return f"takes at most {MOST_KEYS} keys in a sequence"
    return (
        library.declines_layout(call, head_size, *tensors)
        or library.declines_size(call, *tensors)
        or library.declines_heads(heads)
        or _declines_scoring(call)
    )


def _declines_scoring(call: Call) -> str | None:
    scale = int(call.query.shape[-1]) ** -0.5 if call.scale is None else call.scale
    if scale <= 0:
        return "takes a row's maximum before scaling, so needs a positive scale"
    scale *= call.arguments.get("k_scale") or 1
    if not SCALES[0] <= scale <= SCALES[1]:
        return f"needs a scale, times any k_scale, from {SCALES[0]:.0e} to {SCALES[1]:.0f}, not {scale:g}"
    if call.soft_cap and not CAPS[0] <= call.soft_cap <= CAPS[1]:
        return f"needs a soft_cap from {CAPS[0]:.0e} to {CAPS[1]:.0e}, not {call.soft_cap:g}"
    return None


def _prefill_kernel(call: Call) -> str:
    """Only FA2 starts reading at the window's first key, and takes a float8 cache with a wider query."""
    extent = Extent.of(call)
    is_plain = call.window is None and extent.stored == call.dtype
    is_hopper = gpu_of(call.device).sm == 90
    return FA3 if is_hopper and is_plain and extent.longest_query > LONGEST_SHORT_QUERY else FA2


def _variant(call: Call) -> tuple[int | bool, ...]:
    """What names a module after its dtypes: the head sizes, no position encoding, the window and the cap."""
    head_size = int(call.query.shape[-1])
    return head_size, head_size, 0, call.window is not None, bool(call.soft_cap)


def _prepare_batch(call: Call) -> str:
    kernel = _prefill_kernel(call)
    dtypes = call.dtype, Extent.of(call).stored, call.dtype, torch.int32
    library.flashinfer().prefill.get_batch_prefill_module(kernel, *dtypes, *_variant(call), False, False)
    return kernel


def _declines_dense(call: Call) -> str | None:
    if call.cu_seqlens_q and call.capturing:
        return "plans packed sequences on the host, which a CUDA graph cannot"
    return _declines_attending(call, "query", "key", "value")


def _prepare_dense(call: Call) -> str:
    if call.cu_seqlens_q:
        return _prepare_batch(call)
    variant = call.dtype, call.dtype, call.dtype, *_variant(call)
    if _fits_decode(call):
        library.flashinfer().decode.get_single_decode_module(*variant)
        return DECODE
    kernel = _prefill_kernel(call)
    library.flashinfer().prefill.get_single_prefill_module(kernel, *variant, False, False)
    return kernel


def _fits_decode(call: Call) -> bool:
    """Its launcher shares the SMs' blocks among the KV heads, and divides by each one's share, which must not be 0."""
    extent = Extent.of(call)
    return (
        extent.longest_query == 1
        and extent.group in DECODE_GROUPS
        and extent.kv_heads <= gpu_of(call.device).processors
        and all(tensor.is_contiguous() for tensor in call.tensors.values())
    )


@registry.implement(
    "attention",
    backend="flashinfer",
    devices=["cuda"],
    dtypes=library.DTYPES,
    features=["strided"],
    graph_safe=True,
    symbolic=True,
    declines=_declines_dense,
    prepare=_prepare_dense,
)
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
    scoring = Scoring.of(soft_cap, causal, window, scale)
    if cu_seqlens_q is not None and cu_seqlens_k is not None:
        return packed.attend(kernel, query, key, value, cu_seqlens_q, cu_seqlens_k, scoring, return_lse)
    if query.dim() == 4:
        out, lse = keyless(query)
        for i, sequence in enumerate(zip(query, key, value, strict=True)):
            out[i], lse[i] = single.attend(kernel, *sequence, scoring, return_lse=True)
        return (out, lse) if return_lse else out
    rows = query if query.dim() == 3 else query[None]
    out, lse = single.attend(kernel, rows, key, value, scoring, return_lse)
    return (out.view(query.shape), lse.view(query.shape[:-1])) if return_lse else out.view(query.shape)


def _declines_paged(call: Call) -> str | None:
    if isinstance(call.k_scale, TensorInfo) or isinstance(call.v_scale, TensorInfo):
        return "takes k_scale and v_scale as numbers, not as tensors"
    if call.key_cache.strides != call.value_cache.strides:
        return "needs both caches to have the same strides"
    return _declines_attending(call, "query", "key_cache", "value_cache")


@registry.implement(
    "paged_attention",
    backend="flashinfer",
    devices=["cuda"],
    dtypes=library.DTYPES,
    features=["strided", "float8_cache"],
    symbolic=True,
    declines=_declines_paged,
    prepare=_prepare_batch,
)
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
    scoring = Scoring.of(soft_cap, causal, window, scale)
    name = "flashinfer", kernel, query.shape, query.dtype, key_cache.shape, key_cache.dtype, layout, scoring
    if name not in (plans := batch.plans):
        plans[name] = paged.Plan.of(kernel, query, key_cache, batch, layout, scoring)
    plan: paged.Plan = plans[name]
    return plan.attend(query, library.aligned_pair(key_cache, value_cache), k_scale, v_scale, return_lse)


def _declines_merge(call: Call) -> str | None:
    return library.declines_layout(call, call.out_a.shape[-1]) or library.declines_size(call, "out_a")


@registry.implement(
    "merge_attention",
    backend="flashinfer",
    devices=["cuda"],
    dtypes=library.DTYPES,
    features=["strided"],
    graph_safe=True,
    symbolic=True,
    declines=_declines_merge,
    prepare=library.with_module("cascade"),
)
def merge_attention(
    flashinfer: Any, out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor
) -> tuple[Tensor, Tensor]:
    """An infinite lse of either sign marks a part without keys, whose rows may hold anything."""
    if out_a.numel() == 0:
        return keyless(out_a)
    lse_a, lse_b = (part.masked_fill(part.isinf(), -torch.inf) for part in (lse_a, lse_b))
    lse = torch.logaddexp(lse_a, lse_b).contiguous()

    def state(out: Tensor, part: Tensor) -> tuple[Tensor, Tensor]:
        """One head a token, since a block has a limit on heads. A share near 0 stays exact in base 2."""
        is_empty = part.isinf()
        rows = out.masked_fill(is_empty[..., None], 0).contiguous()
        share = ((part - lse) / library.LN_2).masked_fill(is_empty, -torch.inf).contiguous()
        return rows.view(-1, 1, out.shape[-1]), share.view(-1, 1)

    out, _ = flashinfer.merge_state(*state(out_a, lse_a), *state(out_b, lse_b))
    return out.view(out_a.shape).masked_fill_(lse.isnan()[..., None], torch.nan), lse  # the kernel skips a NaN share
