"""`rms_norm` and `add_rms_norm`. FlashInfer's fused kernel normalises the sum before rounding it, so torch adds."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from opreg import Call, kit, registry
from opreg_flashinfer import library

Norm = Callable[[Tensor, Tensor, float], Tensor]
NORMS = {0.0: "rmsnorm", 1.0: "gemma_rmsnorm"}  # by weight_offset
WIDEST = 2**15


def declines(call: Call) -> str | None:
    size = call.x.shape[-1]
    if call.weight_offset not in NORMS:
        return f"has kernels for a weight_offset of 0 or 1, not {call.weight_offset}"
    if call.weight.dtype != call.dtype:
        return "needs weights in the dtype of x"
    if size % 8 or size > WIDEST:
        return f"takes rows whose size is a multiple of 8, up to {WIDEST}"
    return library.declines_size(call, "x")


def prepare(call: Call) -> Norm:
    """FlashInfer builds a kernel for each size, in its first call."""
    norm: Norm = getattr(library.flashinfer().norm, NORMS[call.weight_offset])
    row = torch.ones(1, int(call.x.shape[-1]), dtype=call.dtype, device=call.device)
    norm(row, row[0], 0.0)
    return norm


implement = partial(
    registry.implement,
    backend="flashinfer",
    devices=["cuda"],
    dtypes=library.DTYPES,
    features=["strided", "many_strides"],
    graph_safe=True,
    symbolic=True,
    declines=declines,
    prepare=prepare,
)


@implement("rms_norm")
def rms_norm(norm: Norm, x: Tensor, weight: Tensor, eps: float = 1e-6, *, weight_offset: float = 0.0) -> Tensor:
    if x.numel() == 0:
        return x.new_empty(x.shape)
    return norm(library.as_matrix(x), kit.aligned(weight.contiguous()), float(eps)).view(x.shape)


@implement("add_rms_norm")
def add_rms_norm(
    norm: Norm,
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    inplace: bool = False,
) -> tuple[Tensor, Tensor]:
    summed = residual.add_(x) if inplace else (x + residual).contiguous()
    normed = rms_norm(norm, summed, weight, eps)
    return x.copy_(normed) if inplace else normed, summed
