"""The provider "opreg" for the operators of vLLM's IR. vLLM holds each function to its operator's signature."""

from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.ir import ops

from opreg.engines.vllm import declines
from opreg.runtime import operators

PROVIDER = "opreg"


def declines_norms(config: Any) -> str | None:
    if envs.VLLM_USE_OINK_OPS:
        return "VLLM_USE_OINK_OPS is set"
    return declines.model(config) or declines.before_quantisation(config)


def declines_rope(config: Any) -> str | None:
    if config.compilation_config.mode and config.cache_config.cache_dtype.startswith(("fp8", "nvfp4")):
        return "on a quantised cache, vLLM's compiler may fuse its own with the quantisation of the query"
    return declines.model(config)


DECLINES = {
    "rms_norm": declines_norms,
    "fused_add_rms_norm": declines_norms,
    "rotary_embedding": declines_rope,
    "rotary_embedding_query_only": declines_rope,
}


def takes_norm(x: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None) -> bool:
    """A weight of another dtype is worked out in each call, as Gemma's is, and Inductor fuses that with vLLM's norm."""
    return variance_size is None and weight is not None and weight.dtype == x.dtype and weight.shape == x.shape[-1:]


@ops.rms_norm.register_impl(PROVIDER, supports_args=takes_norm)
def rms_norm(x: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None) -> Tensor:
    assert weight is not None
    return operators.rms_norm(x, weight, epsilon)


def takes_added_norm(
    x: Tensor, x_residual: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None
) -> bool:
    return (x.dtype, x.shape) == (x_residual.dtype, x_residual.shape) and takes_norm(x, weight, epsilon, variance_size)


@ops.fused_add_rms_norm.register_impl(PROVIDER, supports_args=takes_added_norm)
def fused_add_rms_norm(
    x: Tensor, x_residual: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None
) -> tuple[Tensor, Tensor]:
    assert weight is not None
    return operators.add_rms_norm(x, x_residual, weight, epsilon)


def _takes_query(positions: Tensor, query: Tensor, head_size: int, cos_sin_cache: Tensor, is_neox: bool) -> bool:
    """vLLM also allows more positions than rows, any shape of the right size, and a table for each head."""
    dims = positions.dim()
    has_its_rows = dims in (1, 2) and query.shape[:dims] == positions.shape
    has_heads = query.dim() == dims + 1 or query.shape[dims + 1 :] == (head_size,)
    is_usable = cos_sin_cache.dtype in (torch.float32, query.dtype) and cos_sin_cache.device == query.device
    return has_its_rows and has_heads and cos_sin_cache.dim() == 2 and is_usable


def takes_pair(
    positions: Tensor, query: Tensor, key: Tensor, head_size: int, cos_sin_cache: Tensor, is_neox: bool
) -> bool:
    takes_both = all(_takes_query(positions, each, head_size, cos_sin_cache, is_neox) for each in (query, key))
    return takes_both and key.dtype == query.dtype


def _rotated_copies(
    positions: Tensor, query: Tensor, key: Tensor, head_size: int, cos_sin_cache: Tensor, is_neox: bool
) -> tuple[Tensor, Tensor]:
    return operators.rope(positions, query, key, head_size, cos_sin_cache, is_neox)


@ops.rotary_embedding.register_impl(PROVIDER, supports_args=takes_pair, inplace=True, functional_impl=_rotated_copies)
def rotary_embedding(
    positions: Tensor, query: Tensor, key: Tensor, head_size: int, cos_sin_cache: Tensor, is_neox: bool
) -> tuple[Tensor, Tensor]:
    return operators.rope(positions, query, key, head_size, cos_sin_cache, is_neox, inplace=True)


@ops.rotary_embedding_query_only.register_impl(PROVIDER, supports_args=_takes_query)
def rotary_embedding_query_only(
    positions: Tensor, query: Tensor, head_size: int, cos_sin_cache: Tensor, is_neox: bool
) -> Tensor:
    return operators.rope(positions, query, None, head_size, cos_sin_cache, is_neox)[0]
