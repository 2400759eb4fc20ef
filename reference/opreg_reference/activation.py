"""The gate of an MLP: SwiGLU and GeGLU. Each activation is `gate * share(gate)`, with a share from 0 to 1."""

import math
from typing import Literal

import torch
from torch import Tensor

Activation = Literal["silu", "gelu", "gelu_tanh"]

# GELU's approximation: 0.5 * (1 + tanh(u / 2)), which is sigmoid(u), for u = LINEAR * gate + CUBIC * gate ** 3.
LINEAR = 2 * math.sqrt(2 / math.pi)
CUBIC = 0.044715 * LINEAR


def act_and_mul(
    x: Tensor,
    activation: Activation = "silu",
    *,
    out: Tensor | None = None,
    limit: float | None = None,
    alpha: float = 1.0,
    up_offset: float = 0.0,
    interleaved: bool = False,
) -> Tensor:
    """Apply an activation to the first half of each row, the gate, and multiply it by the second half.

    Args:
        x: `[..., 2 * I]`: the gate projection, then the up projection.
        activation: "silu" (Llama), "gelu", or its approximation "gelu_tanh" (Gemma).
        out: Write the result here.
        limit: First clamp the gate to at most this, and the up projection to within plus or minus this.
        alpha: Makes "silu" `gate * sigmoid(alpha * gate)`.
        up_offset: Added to the up projection, after the clamp.
        interleaved: The gate is at the even places of a row, and the up projection at the odd ones.

    Returns:
        `[..., I]`, rounded once. It has a gradient.

    Examples:
        >>> import torch, opreg
        >>> x = torch.tensor([[0.0, 50.0, 7.0, 2.0]])
        >>> opreg.act_and_mul(x).tolist()
        [[0.0, 100.0]]
    """
    gate, up = clamped(*halves(x.double(), interleaved), limit)
    result = gate * _share(alpha * gate, activation) * (up + up_offset)
    return result.to(x.dtype).contiguous() if out is None else out.copy_(result)


def act_and_mul_backward(
    x: Tensor,
    grad_output: Tensor,
    activation: Activation = "silu",
    *,
    limit: float | None = None,
    alpha: float = 1.0,
    up_offset: float = 0.0,
    interleaved: bool = False,
) -> Tensor:
    """The gradient of `act_and_mul`. Autograd calls it.

    Args:
        x: As in the forward call.
        grad_output: The gradient of its result, `[..., I]`.
        activation: As in the forward call.
        limit: As in the forward call.
        alpha: As in the forward call.
        up_offset: As in the forward call.
        interleaved: As in the forward call.

    Returns:
        The gradient of `x`.

    Examples:
        >>> import torch, opreg
        >>> x = torch.tensor([[0.0, 6.0]])
        >>> opreg.act_and_mul_backward(x, torch.ones(1, 1)).tolist()
        [[3.0, 0.0]]
    """
    given = halves(x.double(), interleaved)
    gate, up = clamped(*given, limit)
    share = _share(alpha * gate, activation)
    if activation == "gelu":
        slope = torch.exp(-gate.square() / 2) / math.sqrt(2 * math.pi)
    else:
        slope = share * (1 - share) * (alpha if activation == "silu" else LINEAR + 3 * CUBIC * gate.square())
    gradients = grad_output * (up + up_offset) * (share + gate * slope), grad_output * gate * share
    return joined(*unclamped(gradients, given, limit), interleaved).to(x.dtype)


def halves(x: Tensor, interleaved: bool) -> tuple[Tensor, Tensor]:
    """The gate and the up projection."""
    size = x.shape[-1] // 2
    return (x[..., ::2], x[..., 1::2]) if interleaved else (x[..., :size], x[..., size:])


def joined(gate: Tensor, up: Tensor, interleaved: bool) -> Tensor:
    return torch.stack([gate, up], dim=-1 if interleaved else -2).flatten(-2).contiguous()


def clamped(gate: Tensor, up: Tensor, limit: float | None) -> tuple[Tensor, Tensor]:
    return (gate, up) if limit is None else (gate.clamp(max=limit), up.clamp(-limit, limit))


def unclamped(
    gradients: tuple[Tensor, Tensor], given: tuple[Tensor, Tensor], limit: float | None
) -> tuple[Tensor, Tensor]:
    """The gradients of the halves that were `given`, from those of the clamped ones."""
    if limit is None:
        return gradients
    return gradients[0].masked_fill(given[0] > limit, 0), gradients[1].masked_fill(given[1].abs() > limit, 0)


def _share(gate: Tensor, activation: str) -> Tensor:
    if activation == "gelu":
        return torch.erfc(-gate / math.sqrt(2)) / 2
    return torch.sigmoid(gate if activation == "silu" else LINEAR * gate + CUBIC * gate**3)
