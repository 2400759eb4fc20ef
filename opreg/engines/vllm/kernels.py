"""The provider "opreg" for the operators of vLLM's IR. vLLM holds each function to its operator's signature."""

import torch
from torch import Tensor
from vllm.ir import ops

from opreg.runtime import operators

PROVIDER = "opreg"


def _takes_norm(x: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None) -> bool:
    return variance_size is None and weight is not None and weight.dim() == 1 and _fits(weight, x)


def _fits(table: Tensor, data: Tensor) -> bool:
    return table.dtype in (torch.float32, data.dtype)


@ops.rms_norm.register_impl(PROVIDER, supports_args=_takes_norm)
def rms_norm(x: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None) -> Tensor:
    assert weight is not None
    return operators.rms_norm(x, weight, epsilon)


def _takes_added_norm(
    x: Tensor, x_residual: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None
) -> bool:
    return (x.dtype, x.shape) == (x_residual.dtype, x_residual.shape) and _takes_norm(x, weight, epsilon, variance_size)


@ops.fused_add_rms_norm.register_impl(PROVIDER, supports_args=_takes_added_norm)
def fused_add_rms_norm(
    x: Tensor, x_residual: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None
) -> tuple[Tensor, Tensor]:
    assert weight is not None
    return operators.add_rms_norm(x, x_residual, weight, epsilon)


def _takes_query(positions: Tensor, query: Tensor, head_size: int, cos_sin_cache: Tensor, is_neox: bool) -> bool:
    """vLLM also allows more positions than rows, and tables with a row for each head."""
    has_its_rows = query.dim() - positions.dim() in (1, 2) and query.shape[: positions.dim()] == positions.shape
    return has_its_rows and cos_sin_cache.dim() == 2 and _fits(cos_sin_cache, query)


def _takes_pair(
    positions: Tensor, query: Tensor, key: Tensor, head_size: int, cos_sin_cache: Tensor, is_neox: bool
) -> bool:
    takes_both = all(_takes_query(positions, each, head_size, cos_sin_cache, is_neox) for each in (query, key))
    return takes_both and key.dtype == query.dtype


def _rotated_copies(
    positions: Tensor, query: Tensor, key: Tensor, head_size: int, cos_sin_cache: Tensor, is_neox: bool
) -> tuple[Tensor, Tensor]:
    return operators.rope(positions, query, key, head_size, cos_sin_cache, is_neox)


@ops.rotary_embedding.register_impl(PROVIDER, supports_args=_takes_pair, inplace=True, functional_impl=_rotated_copies)
def rotary_embedding(
    positions: Tensor, query: Tensor, key: Tensor, head_size: int, cos_sin_cache: Tensor, is_neox: bool
) -> tuple[Tensor, Tensor]:
    return operators.rope(positions, query, key, head_size, cos_sin_cache, is_neox, inplace=True)


@ops.rotary_embedding_query_only.register_impl(PROVIDER, supports_args=_takes_query)
def rotary_embedding_query_only(
    positions: Tensor, query: Tensor, head_size: int, cos_sin_cache: Tensor, is_neox: bool
) -> Tensor:
    return operators.rope(positions, query, None, head_size, cos_sin_cache, is_neox)[0]
