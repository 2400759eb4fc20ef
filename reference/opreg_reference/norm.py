"""RMSNorm: float32 arithmetic, one rounding."""

from typing import Literal

import torch
from torch import Tensor

GateActivation = Literal["silu", "sigmoid"]


def rms_norm(
    x: Tensor,
    weight: Tensor | None,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    out: Tensor | None = None,
    gate: Tensor | None = None,
    gate_activation: GateActivation = "silu",
) -> Tensor:
    """Divide each row by its root mean square, and multiply it by the weights.

    Args:
        x: `[..., D]`, such as hidden states `[T, D]` or heads `[T, H, D]`.
        weight: `[D]`, in float32, float16 or bfloat16; or None, for a norm without weights.
        eps: Added to the mean square.
        weight_offset: Added to each weight, in float32. It is 1 for Gemma.
        out: Write the result here. It may be `x` itself.
        gate: Like `x`. The result is multiplied by its activation, as after Qwen3.5's delta rule.
        gate_activation: "silu", or "sigmoid".

    Returns:
        `x / sqrt(mean(x * x) + eps) * (weight_offset + weight)`, like `x`. It has gradients for `x`, `weight` and
        `gate`.

    Examples:
        >>> import torch, opreg
        >>> x = torch.tensor([[2.0, -2.0]])
        >>> opreg.rms_norm(x, torch.tensor([3.0, 5.0]), eps=0.0).tolist()
        [[3.0, -5.0]]
    """
    rows = x.float()
    normed = rows * torch.rsqrt(rows.square().mean(dim=-1, keepdim=True) + eps)
    if weight is not None:
        normed = normed * (weight_offset + weight.float())
    if gate is not None:
        normed = normed * activated(gate, gate_activation)
    return normed.to(x.dtype).contiguous() if out is None else out.copy_(normed)


def activated(gate: Tensor, activation: str) -> Tensor:
    wide = gate.float()
    return wide * wide.sigmoid() if activation == "silu" else wide.sigmoid()


def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    inplace: bool = False,
) -> tuple[Tensor, Tensor]:
    """Add a block's output to the residual stream, and apply the next block's RMSNorm, in one launch.

    Args:
        x: `[..., D]`.
        residual: Of the shape of `x`, in its dtype or in float32.
        weight: As for `rms_norm`.
        eps: As for `rms_norm`.
        weight_offset: As for `rms_norm`.
        inplace: Write `normed` into `x`, and `summed` into `residual`.

    Returns:
        `(normed, summed)`. `summed` is `x + residual`, in the dtype of `residual`. `normed` is `rms_norm(summed)` to
        the bit, rounded to the dtype of `x`. They have gradients for `x`, `residual` and `weight`.

    Examples:
        >>> import torch, opreg
        >>> x, residual = torch.tensor([[1.0, 1.0]]), torch.tensor([[1.0, -3.0]])
        >>> [result.tolist() for result in opreg.add_rms_norm(x, residual, torch.ones(2), eps=0.0)]
        [[[1.0, -1.0]], [[2.0, -2.0]]]
    """
    summed = (x + residual).contiguous()
    normed = rms_norm(summed, weight, eps, weight_offset=weight_offset).to(x.dtype)
    return (x.copy_(normed), residual.copy_(summed)) if inplace else (normed, summed)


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
    """The gradients of `rms_norm` and `add_rms_norm`. Autograd calls it; the options are theirs.

    Args:
        x: As in the forward call.
        weight: As in the forward call, or ones if that had none.
        grad_output: The gradient of the normed result, before any gate; like `x`.
        grad_summed: The gradient of `summed`, in its shape and dtype; or None.
        residual: As in `add_rms_norm`; or None.
        eps: As in the forward call.
        weight_offset: As in the forward call.

    Returns:
        The gradients of `x` and of `weight`, in their dtypes. With `residual`, the first is that of both it and `x`,
        and has the dtype of `residual`.

    Examples:
        >>> import torch, opreg
        >>> x, grad_output = torch.tensor([[2.0, -2.0]]), torch.tensor([[4.0, 0.0]])
        >>> [gradient.tolist() for gradient in opreg.rms_norm_backward(x, torch.ones(2), grad_output, eps=0.0)]
        [[[1.0, 1.0]], [4.0, 0.0]]
    """
    if residual is not None:
        x = x + residual
    factor = torch.rsqrt(x.double().square().mean(dim=-1, keepdim=True) + eps)
    unit = x * factor
    grad_unit = grad_output * (weight_offset + weight.double())
    grad_x = factor * (grad_unit - unit * (grad_unit * unit).mean(dim=-1, keepdim=True))
    if grad_summed is not None:
        grad_x = grad_x + grad_summed
    grad_weight = (grad_output * unit).reshape(-1, x.shape[-1]).sum(dim=0)
    return grad_x.to(x.dtype).contiguous(), grad_weight.to(weight.dtype)
