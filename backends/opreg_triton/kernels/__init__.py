"""The kernels. Importing this imports Triton."""

from opreg_triton.kernels.activation import gate, gate_backward
from opreg_triton.kernels.attention import attention
from opreg_triton.kernels.cache_copy import copy_blocks, read_cache
from opreg_triton.kernels.merge import merge_parts, merge_two
from opreg_triton.kernels.norm import norm, norm_backward
from opreg_triton.kernels.preamble import preamble

__all__ = [
    "attention",
    "copy_blocks",
    "gate",
    "gate_backward",
    "merge_parts",
    "merge_two",
    "norm",
    "norm_backward",
    "preamble",
    "read_cache",
]
