"""RMSNorm and its backward pass."""

import torch
from torch import Tensor

from opreg_reference.norm import activated
from opreg_torch.claims import implement

FEATURES = ["strided", "many_strides", "float32_residual", "weight_dtype", "no_weight"]


def _inverse_rms(rows: Tensor, eps: float) -> Tensor:
    return torch.rsqrt(rows.square().mean(dim=-1, keepdim=True) + eps)


def _float_rows(x: Tensor) -> Tensor:
    """A new, contiguous tensor: the order of a row's sum would depend on its strides and its alignment."""
    return x.to(torch.float32, copy=True, memory_format=torch.contiguous_format)


@implement("rms_norm", features=FEATURES)
def rms_norm(
    x: Tensor,
    weight: Tensor | None,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    gate: Tensor | None = None,
    gate_activation: str = "silu",
) -> Tensor:
    rows = _float_rows(x)
    rows *= _inverse_rms(rows, eps)
    if weight is not None:
        rows *= weight.float() + weight_offset
    if gate is not None:
        rows *= activated(gate, gate_activation)
    return rows.to(x.dtype)


@implement("add_rms_norm", features=FEATURES)
def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    inplace: bool = False,
) -> tuple[Tensor, Tensor]:
    summed = residual.add_(x) if inplace else (x + residual).contiguous()
    normed = rms_norm(summed, weight, eps, weight_offset=weight_offset)
    return x.copy_(normed) if inplace else normed.to(x.dtype), summed


@implement("rms_norm_backward", features=FEATURES)
def rms_norm_backward(
    x: Tensor,
    weight: Tensor,
    grad_output: Tensor,
    grad_summed: Tensor | None = None,
    *,
    residual: Tensor | None = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
) -> tuple[Tensor, Tensor]:
    summed = x if residual is None else x + residual
    unit, gradient = _float_rows(summed), _float_rows(grad_output)
    factor = _inverse_rms(unit, eps)
    unit *= factor
    grad_weight = (gradient * unit).view(-1, x.shape[-1]).sum(dim=0)
    gradient *= weight.float() + weight_offset
    gradient -= unit * (gradient * unit).mean(dim=-1, keepdim=True)
    gradient *= factor
    if grad_summed is not None:
        gradient += grad_summed
    return gradient.to(summed.dtype), grad_weight.to(weight.dtype)
