"""The named tuples in which kernels see tensors. Strides count elements.

Two limits of Triton 3.6 shape the tuples that are passed from the host. It loses a None in a tuple, so () stands for
None there. It also loses a 1 in a tuple whose parent holds plain values too, so a tuple holds only tuples or none.
"""

from typing import NamedTuple

from torch import Tensor

from opreg_reference.formats import HEADER_BYTES

# Of the workspace in which `attention` leaves parts for `merge_parts`.
ROW_TAIL = 8  # floats after a row's channels: room for a float64 log sum, which keeps the next row aligned
BAND_ROWS = 8  # that one program of the merge looks at


class Heads(NamedTuple):
    """Heads by (outer, inner, head): those of tokens by (sequence, token), those of a cache by (block, row)."""

    data: Tensor
    outer_stride: int
    inner_stride: int
    head_stride: int
    element_stride: int


class Rows(NamedTuple):
    """Rows by (outer, middle, inner), the three dimensions before the last."""

    data: Tensor
    outer_stride: int
    middle_stride: int
    inner_stride: int
    element_stride: int


class Vector(NamedTuple):
    data: Tensor | None  # None only in a Vector that a kernel builds
    stride: int


class Matrix(NamedTuple):
    data: Tensor
    row_stride: int
    column_stride: int


class Number(NamedTuple):
    number: float


class RowTerms(NamedTuple):
    """What `grad_query` works out for each query and head, and `grad_key_value` reads: contiguous [heads, tokens]."""

    log_sums: Tensor  # in base 2, and in the dtype of the scores
    deltas: Tensor


# The scale of a float8 cache or query: an element for each head, one number, or () for 1.
Scale = Vector | Number | tuple[()]
UNSCALED = ()


def token_heads(rows: Tensor, token_dims: int, size: int) -> Heads:
    """`rows` has 0 to 2 dimensions of tokens, then [H * size] or [H, size]."""
    strides = rows.stride()
    outer = strides[0] if token_dims == 2 else 0
    inner = strides[token_dims - 1] if token_dims else 0
    head = strides[-1] * size if len(strides) == token_dims + 1 else strides[-2]
    return Heads(rows, outer, inner, head, strides[-1])


def cache_heads(cache: Tensor, layout: str) -> Heads:
    strides = cache.stride()
    if len(strides) == 5:  # packed: its rows are those of the codes
        return Heads(cache, strides[0], cache.shape[3] * cache.shape[4] - HEADER_BYTES, strides[1], 1)
    block, second, third, element = strides
    if layout == "NHD":
        return Heads(cache, block, second, third, element)
    return Heads(cache, block, third, second, element)


def rows_of(tensor: Tensor) -> Rows:
    """A tensor of more than four dimensions must be contiguous."""
    if tensor.ndim > 4:
        tensor = tensor.flatten(0, -4)
    return Rows(tensor, *(0, 0, 0, *tensor.stride())[-4:])


def vector(tensor: Tensor) -> Vector:
    return Vector(tensor, tensor.stride(0))


def optional_vector(tensor: Tensor | None) -> Vector | tuple[()]:
    return () if tensor is None else vector(tensor)


def indices(tensor: Tensor | None) -> tuple[Tensor | None, int]:
    """A vector of indices as two arguments. Inside a tuple, each alignment of a slice would be compiled anew."""
    return (None, 0) if tensor is None else (tensor, tensor.stride(0))


def cache_scale(scale: float | Tensor | None) -> Scale:
    if scale is None:
        return UNSCALED
    if isinstance(scale, Tensor):
        return Vector(scale, scale.stride(0) if scale.numel() > 1 else 0)
    return Number(float(scale))
