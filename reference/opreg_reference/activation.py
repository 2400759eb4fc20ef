"""The gate of an MLP: SwiGLU and GeGLU. Each activation is `gate * share(gate)`, with a share from 0 to 1."""

import math
from typing import Literal

import torch
from torch import Tensor

Activation = Literal["silu", "gelu", "gelu_tanh"]

# GELU's approximation: 0.5 * (1 + tanh(u / 2)), which is sigmoid(u), for u = LINEAR * gate + CUBIC * gate ** 3.
LINEAR = 2 * math.sqrt(2 / math.pi)
CUBIC = 0.044715 * LINEAR


def act_and_mul(x: Tensor, activation: Activation = "silu", *, out: Tensor | None = None) -> Tensor:
    """Apply an activation to the first half of each row, the gate, and multiply it by the second half.

    Args:
        x: `[..., 2 * I]`: the gate projection, then the up projection.
        activation: "silu" (Llama), "gelu", or its approximation "gelu_tanh" (Gemma).
        out: Write the result here.

    Returns:
        `[..., I]`, rounded once. It has a gradient.

    Examples:
        >>> import torch, opreg
        >>> x = torch.tensor([[0.0, 50.0, 7.0, 2.0]])
        >>> opreg.act_and_mul(x).tolist()
        [[0.0, 100.0]]
    """
    gate, up = x.double().unflatten(-1, (2, -1)).unbind(-2)
    result = gate * _share(gate, activation) * up
    return result.to(x.dtype).contiguous() if out is None else out.copy_(result)


def act_and_mul_backward(x: Tensor, grad_output: Tensor, activation: Activation = "silu") -> Tensor:
    """The gradient of `act_and_mul`. Autograd calls it.

    Args:
        x: As in the forward call.
        grad_output: The gradient of its result, `[..., I]`.
        activation: As in the forward call.

    Returns:
        The gradient of `x`.

    Examples:
        >>> import torch, opreg
        >>> x = torch.tensor([[0.0, 6.0]])
        >>> opreg.act_and_mul_backward(x, torch.ones(1, 1)).tolist()
        [[3.0, 0.0]]
    """
    gate, up = x.double().unflatten(-1, (2, -1)).unbind(-2)
    share = _share(gate, activation)
    if activation == "gelu":
        slope = torch.exp(-gate.square() / 2) / math.sqrt(2 * math.pi)
    else:
        slope = share * (1 - share) * (1 if activation == "silu" else LINEAR + 3 * CUBIC * gate.square())
    gradients = [grad_output * up * (share + gate * slope), grad_output * gate * share]
    return torch.cat(gradients, dim=-1).to(x.dtype).contiguous()


def _share(gate: Tensor, activation: str) -> Tensor:
    if activation == "gelu":
        return torch.erfc(-gate / math.sqrt(2)) / 2
    return torch.sigmoid(gate if activation == "silu" else LINEAR * gate + CUBIC * gate**3)
