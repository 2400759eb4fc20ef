"""The gate and its backward pass, on torch's own activations."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from opreg_reference.activation import clamped, halves, joined, unclamped
from opreg_torch.claims import implement

# Beyond this, every activation is 0 or the gate itself in float32. torch's slope is NaN once a gate's cube overflows.
SATURATED = 1e4

_FORWARD: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": partial(functional.gelu, approximate="none"),
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}
_BACKWARD: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "silu": torch.ops.aten.silu_backward,
    "gelu": partial(torch.ops.aten.gelu_backward, approximate="none"),
    "gelu_tanh": partial(torch.ops.aten.gelu_backward, approximate="tanh"),
}


def _activated(gate: Tensor, activation: str, alpha: float) -> Tensor:
    return _FORWARD[activation](gate) if alpha == 1 else (alpha * gate).sigmoid_().mul_(gate)


@implement("act_and_mul", features=["strided", "many_strides"])
def act_and_mul(
    x: Tensor,
    activation: str = "silu",
    *,
    limit: float | None = None,
    alpha: float = 1.0,
    up_offset: float = 0.0,
    interleaved: bool = False,
) -> Tensor:
    gate, up = clamped(*halves(x.float(), interleaved), limit)
    return _activated(gate, activation, alpha).mul_(up + up_offset if up_offset else up).to(x.dtype).contiguous()


@implement("act_and_mul_backward", features=["strided", "many_strides"])
def act_and_mul_backward(
    x: Tensor,
    grad_output: Tensor,
    activation: str = "silu",
    *,
    limit: float | None = None,
    alpha: float = 1.0,
    up_offset: float = 0.0,
    interleaved: bool = False,
) -> Tensor:
    given = halves(x.float(), interleaved)
    gate, up = clamped(*given, limit)
    grad_gate = _BACKWARD[activation](grad_output * (up + up_offset), (alpha * gate).clamp(-SATURATED, SATURATED))
    gradients = grad_gate, grad_output * _activated(gate, activation, alpha)
    return joined(*unclamped(gradients, given, limit), interleaved).to(x.dtype)
