"""The norms and the gate as calls of their kernels. Options that they leave unread were compiled in."""

from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from opreg import Call

NORM_FEATURES = ["strided", "float32_residual", "weight_dtype"]

_new = partial(torch.empty_like, memory_format=torch.contiguous_format)


class NormKernel(Protocol):
    def __call__(
        self,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor,
        out: Tensor,
        summed: Tensor | None,
        eps: float,
        weight_offset: float,
        threads: int = 1,  # of the CPU
        /,
    ) -> None: ...


class GateKernel(Protocol):
    def __call__(self, x: Tensor, out: Tensor, threads: int = 1, /) -> None: ...


def norm_dtypes(call: Call) -> dict[str, torch.dtype]:
    """Those for which a norm's kernel is built. Without a residual, the "sum" is x."""
    summed = call.arguments.get("residual") or call.x
    return {"dtype": call.dtype, "sum_dtype": summed.dtype, "weight_dtype": call.weight.dtype}


def rms_norm(
    kernel: NormKernel,
    x: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    out: Tensor | None = None,
) -> Tensor:
    if out is None:
        out = _new(x)
    kernel(x, None, weight, out, None, eps, weight_offset)
    return out


def add_rms_norm(
    kernel: NormKernel,
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    inplace: bool = False,
) -> tuple[Tensor, Tensor]:
    normed, summed = (x, residual) if inplace else (_new(x), _new(residual))
    kernel(x, residual, weight, normed, summed, eps, weight_offset)
    return normed, summed


def act_and_mul(kernel: GateKernel, x: Tensor, activation: str = "silu", *, out: Tensor | None = None) -> Tensor:
    if out is None:
        *rows, width = x.shape
        out = x.new_empty((*rows, width // 2))
    kernel(x, out)
    return out
