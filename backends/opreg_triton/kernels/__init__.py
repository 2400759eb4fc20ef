"""The kernels. Importing this imports Triton."""

from opreg_triton.kernels.activation import gate, gate_backward
from opreg_triton.kernels.attention import attention
from opreg_triton.kernels.cache_copy import copy_blocks, read_cache
from opreg_triton.kernels.grad_key_value import grad_key_value
from opreg_triton.kernels.grad_query import grad_query
from opreg_triton.kernels.merge import merge_parts, merge_two
from opreg_triton.kernels.norm import norm, norm_backward
from opreg_triton.kernels.preamble import preamble
from opreg_triton.kernels.step import append, locate_tokens

__all__ = [
    "append",
    "attention",
    "copy_blocks",
    "gate",
    "gate_backward",
    "grad_key_value",
    "grad_query",
    "locate_tokens",
    "merge_parts",
    "merge_two",
    "norm",
    "norm_backward",
    "preamble",
    "read_cache",
]
