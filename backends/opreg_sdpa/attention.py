"""`attention` on the kernels behind `scaled_dot_product_attention`. Called directly, they also return the lse."""

import math
from collections.abc import Callable
from contextlib import nullcontext

import torch
from torch import Tensor
from torch.nn.functional import pad

from opreg import Call, kit, registry

# Takes query, key and value as [B, H, T, D], `causal` and the scale. Returns the output and the lse.
Kernel = Callable[[Tensor, Tensor, Tensor, bool, float], tuple[Tensor, ...]]

HALVES = [torch.float16, torch.bfloat16]
MOST_IN_A_GRID = 2**16 - 1  # sequences, and heads
SCALES = 2.0**-60, 16.0  # they multiply the scale and log2(e) in float32, and need a positive product
TILE = 128  # tokens
LENGTHS_PER_OCTAVE = 8


def on_cudnn(query: Tensor, key: Tensor, value: Tensor, causal: bool, scale: float) -> tuple[Tensor, ...]:
    cudnn = torch.ops.aten._scaled_dot_product_cudnn_attention
    return tuple(cudnn(query, key, value, None, True, is_causal=causal, scale=scale)[:2])


def on_flash(query: Tensor, key: Tensor, value: Tensor, causal: bool, scale: float) -> tuple[Tensor, ...]:
    flash = torch.ops.aten._scaled_dot_product_flash_attention
    return tuple(flash(query, key, value, is_causal=causal, scale=scale)[:2])


def on_cpu(query: Tensor, key: Tensor, value: Tensor, causal: bool, scale: float) -> tuple[Tensor, ...]:
    flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    return tuple(flash(query, key, value, is_causal=causal, scale=scale))


def planned_length(tokens: int) -> int:
    """cuDNN builds a plan for each new length, which takes far longer than a call. So it gets only a few lengths."""
    step = TILE
    while 2 * LENGTHS_PER_OCTAVE * step < tokens:
        step *= 2
    return -(-tokens // step) * step


def padding(kernel: Kernel) -> Kernel:
    """`kernel` on a planned length. The causal mask hides the added keys from every real query."""

    def padded(query: Tensor, key: Tensor, value: Tensor, causal: bool, scale: float) -> tuple[Tensor, ...]:
        tokens = query.shape[2]
        if added := planned_length(tokens) - tokens:
            rows = (pad(each.transpose(1, 2), (0, 0, 0, 0, 0, added)).transpose(1, 2) for each in (query, key, value))
            query, key, value = rows
        return tuple(each[:, :, :tokens] for each in kernel(query, key, value, causal, scale))

    return padded


def declines(call: Call, largest_head: int = 256) -> str | None:
    extent = kit.Extent.of(call)
    queries, size = extent.longest_query, extent.head_size
    if queries < 2 or extent.keys < 2:
        return "takes sequences of at least two queries and keys"
    if call.causal and queries != extent.keys:
        return "has a causal mask only for as many queries as keys"
    if size != extent.value_size or size % 8 or size > largest_head:
        return f"takes keys and values of one size, a multiple of 8 up to {largest_head}"
    if call.scale is not None and not SCALES[0] <= call.scale <= SCALES[1]:
        return "takes a scale from 2**-60 to 16"
    if extent.sequences > MOST_IN_A_GRID or extent.kv_heads * extent.group > MOST_IN_A_GRID:
        return f"takes at most {MOST_IN_A_GRID} sequences and heads"
    for tensor in (call.query, call.key, call.value):
        if any(stride == 0 for stride in tensor.strides):
            return "takes no expanded tensor"
        if sum(map(math.prod, zip(tensor.shape, tensor.strides, strict=True))) > 2**32 or tensor.numel() > 2**30:
            return "takes tensors of up to 2**30 elements"
    return kit.declines_strides(call, "query", "key", "value")


def declines_cudnn(call: Call) -> str | None:
    if reason := declines(call, largest_head=128):
        return reason
    extent = kit.Extent.of(call)
    if not call.causal and any(planned_length(each) != each for each in (extent.longest_query, extent.keys)):
        return "would build a plan for each new length, and can pad only a causal call"
    return None


def attention(
    kernel: Kernel,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    max_q_len: int | None = None,
    max_kv_len: int | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    is_autocast = torch._C._is_any_autocast_enabled()  # which would change the dtype of the flash kernel's result
    batched = (each if each.dim() == 4 else each[None] for each in map(kit.aligned, (query, key, value)))
    queries, keys, values = (each.transpose(1, 2) for each in batched)
    with torch.autocast(query.device.type, enabled=False) if is_autocast else nullcontext():
        out, lse = kernel(queries, keys, values, causal, query.shape[-1] ** -0.5 if scale is None else scale)
    out = out.transpose(1, 2).reshape(query.shape).contiguous()
    return (out, lse.transpose(1, 2).reshape(query.shape[:-1]).contiguous()) if return_lse else out


def _register(variant: str, kernel: Kernel, device: str, declines: Callable[[Call], str | None]) -> None:
    registry.implement(
        "attention",
        backend="sdpa",
        variant=variant,
        devices=[device],
        dtypes=kit.FLOATS if device == "cpu" else HALVES,
        features=["strided"],
        graph_safe=True,
        symbolic=True,
        declines=declines,
        prepare=lambda call: kernel,
    )(attention)


_register("cudnn", padding(on_cudnn), "cuda", declines_cudnn)
_register("flash", on_flash, "cuda", declines)
_register("cpu", on_cpu, "cpu", declines)
