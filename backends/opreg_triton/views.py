"""The shapes in which kernels see their arguments. Strides count elements.

Triton 3.6 loses a None in a tuple, and a 1 in a tuple whose parent also holds plain values. So () stands for
None, and a tuple holds either only tuples or none.
"""

from typing import NamedTuple

from torch import Tensor


class Heads(NamedTuple):
    """Heads by (outer, inner, head): those of tokens by (sequence, token), those of a cache by (block, row)."""

    data: Tensor
    outer_stride: int
    inner_stride: int
    head_stride: int
    lane_stride: int

    @classmethod
    def of_tokens(cls, rows: Tensor, token_dims: int, size: int) -> "Heads":
        """`rows` has 0 to 2 dimensions of tokens, then [H * size] or [H, size]."""
        strides = rows.stride()
        outer, inner = (0, 0, *strides[:token_dims])[-2:]
        head = strides[-1] * size if len(strides) == token_dims + 1 else strides[-2]
        return cls(rows, outer, inner, head, strides[-1])

    @classmethod
    def of_cache(cls, cache: Tensor, layout: str) -> "Heads":
        block, second, third, lane = cache.stride()
        return cls(cache, block, *((second, third) if layout == "NHD" else (third, second)), lane)


# A one-dimensional tensor and its stride, or ().
Vector = tuple[Tensor, int] | tuple[()]


def vector(tensor: Tensor | None) -> Vector:
    return () if tensor is None else (tensor, tensor.stride(-1))


# A float8 cache's scale: a vector with an element for each head, or one number.
Scale = Vector | tuple[float]


def cache_scale(scale: float | Tensor | None) -> Scale:
    if isinstance(scale, Tensor):
        return scale, scale.stride(0) if scale.numel() > 1 else 0
    return (float(scale or 1),)
