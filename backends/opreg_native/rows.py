"""The norms and the gate as calls of their kernels. Options that they leave unread were compiled in."""

from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from opreg import Call

NORM_FEATURES = ["strided", "float32_residual", "weight_dtype", "no_weight"]

_new = partial(torch.empty_like, memory_format=torch.contiguous_format)


class NormKernel(Protocol):
    def __call__(
        self,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor | None,  # None stands for zeros
        gate: Tensor | None,
        out: Tensor,
        summed: Tensor | None,
        eps: float,
        weight_offset: float,
        threads: int = 1,  # of the CPU
        /,
    ) -> None: ...


class GateKernel(Protocol):
    def __call__(
        self, x: Tensor, out: Tensor, limit: float | None, alpha: float, up_offset: float, threads: int = 1, /
    ) -> None: ...


def norm_defines(call: Call) -> dict[str, object]:
    """Without a residual, the "sum" is x."""
    summed, weight = call.arguments.get("residual") or call.x, call.weight or call.x
    dtypes = {"dtype": call.dtype, "sum_dtype": summed.dtype, "weight_dtype": weight.dtype}
    gate = call.gate_activation if call.arguments.get("gate") else "none"
    return dtypes | {"has_weight": bool(call.weight), "gate": gate}


def gate_defines(call: Call) -> dict[str, object]:
    is_adjusted = (call.limit, call.alpha, call.up_offset) != (None, 1, 0)
    return {
        "dtype": call.dtype,
        "activation": call.activation,
        "adjusted": is_adjusted,
        "interleaved": call.interleaved,
    }


def rms_norm(
    kernel: NormKernel,
    x: Tensor,
    weight: Tensor | None,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    out: Tensor | None = None,
    gate: Tensor | None = None,
    gate_activation: str = "silu",
) -> Tensor:
    if out is None:
        out = _new(x)
    kernel(x, None, weight, gate, out, None, eps, 1.0 if weight is None else weight_offset)
    return out


def add_rms_norm(
    kernel: NormKernel,
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    inplace: bool = False,
) -> tuple[Tensor, Tensor]:
    normed, summed = (x, residual) if inplace else (_new(x), _new(residual))
    kernel(x, residual, weight, None, normed, summed, eps, 1.0 if weight is None else weight_offset)
    return normed, summed


def act_and_mul(
    kernel: GateKernel,
    x: Tensor,
    activation: str = "silu",
    *,
    out: Tensor | None = None,
    limit: float | None = None,
    alpha: float = 1.0,
    up_offset: float = 0.0,
    interleaved: bool = False,
) -> Tensor:
    if out is None:
        *rows, width = x.shape
        out = x.new_empty((*rows, width // 2))
    kernel(x, out, limit, alpha, up_offset)
    return out
