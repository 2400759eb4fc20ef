"""The older of `flash_attn`'s two RMSNorms, in terms of the newer. `triton.layer_norm` explains the arguments."""

from typing import Any

import torch
from torch import Tensor

from opreg.engines.flash_attn.options import bad_shape
from opreg.flash_attn.ops.triton import layer_norm

__all__ = [
    "DropoutAddRMSNorm",
    "RMSNorm",
    "dropout_add_rms_norm",
    "dropout_add_rms_norm_parallel_residual",
    "rms_norm",
]


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """`x / sqrt(mean(x * x) + epsilon) * weight`."""
    normed: Tensor = layer_norm.rms_norm_fn(x, weight, None, eps=epsilon)
    return normed


def dropout_add_rms_norm(
    x0: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    dropout_p: float,
    epsilon: float,
    rowscale: Tensor | None = None,
    layerscale: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    return_dropout_mask: bool = False,
) -> Any:
    """Normalise `dropout(x0 * rowscale * layerscale) + residual`. `layerscale` is `[D]`."""
    options = epsilon, dropout_p, rowscale, prenorm, residual_in_fp32, False, return_dropout_mask
    if layerscale is None:
        return layer_norm.rms_norm_fn(x0, weight, bias, residual, None, None, None, *options)
    if layerscale.shape != x0.shape[-1:]:
        raise bad_shape("layerscale", layerscale, f"{x0.shape[-1]}")
    results = layer_norm.rms_norm_fn(
        x0.float() * layerscale, weight, bias, residual, None, None, None, *options, x0.dtype
    )
    return (results[0], results[1].to(x0.dtype)) if prenorm and residual is None and not residual_in_fp32 else results


def dropout_add_rms_norm_parallel_residual(
    x0: Tensor,
    x1: Tensor | None,
    residual: Tensor | None,
    weight0: Tensor,
    bias0: Tensor | None,
    weight1: Tensor | None,
    bias1: Tensor | None,
    dropout_p: float,
    epsilon: float,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    return_dropout_mask: bool = False,
) -> tuple[Tensor | None, ...]:
    """Two norms of `dropout(x0) + dropout(x1) + residual`, and with `prenorm` that sum. Without `weight1`, the second
    norm is None."""
    options = epsilon, dropout_p, None, True, residual_in_fp32, False, return_dropout_mask
    results = layer_norm.rms_norm_fn(x0, weight0, bias0, residual, x1, weight1, bias1, *options)
    norms = results[0], None if weight1 is None else results[1]
    return (*norms, results[-1]) if prenorm else norms


class RMSNorm(layer_norm.RMSNorm):
    """`rms_norm` with its weights."""

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(hidden_size, eps, device=device, dtype=dtype)


class DropoutAddRMSNorm(layer_norm.RMSNorm):
    """`dropout_add_rms_norm` with its weights. It drops out only in training."""

    def __init__(
        self,
        hidden_size: int,
        prenorm: bool = False,
        p: float = 0.0,
        eps: float = 1e-5,
        residual_in_fp32: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(hidden_size, eps, device=device, dtype=dtype)
        self.prenorm, self.p, self.residual_in_fp32 = prenorm, p, residual_in_fp32

    def forward(self, x0: Tensor, residual: Tensor | None = None) -> Any:  # type: ignore[override]
        options = self.p if self.training else 0.0, self.eps, None, None, self.prenorm, self.residual_in_fp32
        return dropout_add_rms_norm(x0, residual, self.weight, None, *options)
