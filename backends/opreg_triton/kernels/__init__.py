"""The kernels. Importing this imports Triton."""

from opreg_triton.kernels.attention import attention
from opreg_triton.kernels.merge import merge_parts, merge_two
from opreg_triton.kernels.preamble import preamble

__all__ = ["attention", "merge_parts", "merge_two", "preamble"]
