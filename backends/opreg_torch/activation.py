"""The gate and its backward pass, on torch's own activations."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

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


@implement("act_and_mul", features=["strided", "many_strides"])
def act_and_mul(x: Tensor, activation: str = "silu") -> Tensor:
    gate, up = x.chunk(2, dim=-1)
    return _FORWARD[activation](gate.float()).mul_(up).to(x.dtype).contiguous()


@implement("act_and_mul_backward", features=["strided", "many_strides"])
def act_and_mul_backward(x: Tensor, grad_output: Tensor, activation: str = "silu") -> Tensor:
    gate, up = x.float().chunk(2, dim=-1)
    grad_gate = _BACKWARD[activation](grad_output * up, gate.clamp(-SATURATED, SATURATED))
    return torch.cat([grad_gate, grad_output * _FORWARD[activation](gate)], dim=-1).to(x.dtype).contiguous()
