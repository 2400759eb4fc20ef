"""`flash_attn`'s norms with a residual stream. A plain RMSNorm, with or without the addition, is one launch."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from opreg.core.errors import InvalidInputError
from opreg.core.validation import need
from opreg.engines.flash_attn.options import bad_shape
from opreg.runtime.operators import add_rms_norm, rms_norm

__all__ = ["RMSNorm", "layer_norm_fn", "rms_norm_fn"]


def layer_norm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None = None,
    x1: Tensor | None = None,
    weight1: Tensor | None = None,
    bias1: Tensor | None = None,
    eps: float = 1e-6,
    dropout_p: float = 0.0,
    rowscale: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    zero_centered_weight: bool = False,
    is_rms_norm: bool = False,
    return_dropout_mask: bool = False,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    residual_out: Tensor | None = None,
) -> Any:
    """Normalise the sum `dropout(x * rowscale) + dropout(x1) + residual`. Every tensor has a gradient.

    Args:
        x: `[..., D]`, and so are `residual` and `x1`.
        weight: `[D]`, and so are `bias`, `weight1` and `bias1`.
        weight1: Makes a second result from the same sum, with `bias1`.
        rowscale: One factor for each row of `x`.
        prenorm: Return the sum too. It has the dtype of `residual`.
        residual_in_fp32: Without `residual`, the sum is float32, and not of the dtype of `x`.
        zero_centered_weight: The weights stand for `1 + weight`.
        is_rms_norm: Do not subtract the mean. Otherwise this is torch's LayerNorm.
        return_dropout_mask: Must be false.
        out_dtype: Of the results. The default is that of `out`, or else of `x`.
        out: Write the first result here.
        residual_out: Write the sum here.

    Returns:
        The result alone, or a tuple that goes on with the second result and with the sum.
    """
    need(not return_dropout_mask, "return_dropout_mask", return_dropout_mask, "False: opreg keeps no mask")
    need(0 <= dropout_p < 1, "dropout_p", dropout_p, "at least 0, and below 1")
    for name, rows in (("residual", residual), ("x1", x1), ("out", out), ("residual_out", residual_out)):
        if rows is not None and rows.shape != x.shape:
            raise bad_shape(name, rows, ", ".join(map(str, x.shape)))
    for name, vector in (("weight", weight), ("bias", bias), ("weight1", weight1), ("bias1", bias1)):
        if vector is not None and vector.shape != x.shape[-1:]:
            raise bad_shape(name, vector, f"{x.shape[-1]}")
    dtype = out_dtype or (x if out is None else out).dtype
    like_sum = residual if residual_out is None else residual_out
    sum_dtype = (torch.float32 if residual_in_fp32 else x.dtype) if like_sum is None else like_sum.dtype
    offset = 1.0 if zero_centered_weight else 0.0

    is_plain = is_rms_norm and not dropout_p and bias is None and x1 is None and weight1 is None and rowscale is None
    if is_plain and dtype == x.dtype and residual is None:
        results, summed = [rms_norm(x, weight, eps, weight_offset=offset)], x
    elif is_plain and residual is not None and dtype == x.dtype and residual.dtype in (dtype, torch.float32):
        normed, summed = add_rms_norm(x, residual, weight, eps, weight_offset=offset)
        results = [normed]
    else:
        summed = _sum(x, x1, residual, rowscale, dropout_p)
        unit = rms_norm(summed, None, eps) if is_rms_norm else functional.layer_norm(summed, x.shape[-1:], eps=eps)
        pairs = [(weight, bias)] if weight1 is None else [(weight, bias), (weight1, bias1)]
        results = [(unit * (offset + w.float()) + (0 if b is None else b)).to(dtype) for w, b in pairs]

    if residual_out is not None:  # before `out`, which may be `x`
        summed = residual_out.copy_(summed)
    if prenorm:
        results.append(summed.to(sum_dtype, copy=summed is out))
    if out is not None:
        results[0] = out.copy_(results[0])
    return results[0] if len(results) == 1 else tuple(results)


def rms_norm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None = None,
    x1: Tensor | None = None,
    weight1: Tensor | None = None,
    bias1: Tensor | None = None,
    eps: float = 1e-6,
    dropout_p: float = 0.0,
    rowscale: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    zero_centered_weight: bool = False,
    return_dropout_mask: bool = False,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    residual_out: Tensor | None = None,
) -> Any:
    """`layer_norm_fn` with `is_rms_norm`."""
    options = eps, dropout_p, rowscale, prenorm, residual_in_fp32, zero_centered_weight, True, return_dropout_mask
    return layer_norm_fn(x, weight, bias, residual, x1, weight1, bias1, *options, out_dtype, out, residual_out)


def _sum(x: Tensor, x1: Tensor | None, residual: Tensor | None, rowscale: Tensor | None, dropout_p: float) -> Tensor:
    """In float32."""
    total = x.float()
    if rowscale is not None:
        if rowscale.numel() * x.shape[-1] != x.numel():
            raise InvalidInputError(f"rowscale has {rowscale.numel()} elements, but must have one for each row of x")
        total = total * rowscale.reshape(*x.shape[:-1], 1)
    total = functional.dropout(total, dropout_p)
    if x1 is not None:
        total = total + functional.dropout(x1.float(), dropout_p)
    return total if residual is None else total + residual.float()


class RMSNorm(torch.nn.Module):
    """`rms_norm_fn` with its weights. It drops out only in training."""

    bias: None

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        dropout_p: float = 0.0,
        zero_centered_weight: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.eps, self.zero_centered_weight = eps, zero_centered_weight
        self.drop = torch.nn.Dropout(dropout_p) if dropout_p else None
        self.weight = torch.nn.Parameter(torch.empty(hidden_size, device=device, dtype=dtype))
        self.register_parameter("bias", None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        torch.nn.init.constant_(self.weight, 0.0 if self.zero_centered_weight else 1.0)

    def forward(
        self, x: Tensor, residual: Tensor | None = None, prenorm: bool = False, residual_in_fp32: bool = False
    ) -> Any:
        dropout_p = self.drop.p if self.training and self.drop is not None else 0.0
        options = self.eps, dropout_p, None, prenorm, residual_in_fp32, self.zero_centered_weight
        return rms_norm_fn(x, self.weight, self.bias, residual, None, None, None, *options)
