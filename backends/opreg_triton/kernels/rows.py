"""Tiles [rows, channels] of tensors that are seen as `views.Rows`. TRAITS is a `RowTraits`."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

COUNTS = ["count", "middles", "inners"]  # all rows, and the sizes of the last two dimensions that count them


class RowIndex(NamedTuple):
    outer: tl.tensor
    middle: tl.tensor
    inner: tl.tensor
    exists: tl.tensor


@triton.jit
def index_rows(tile: tl.tensor, count: tl.tensor, middles: tl.tensor, inners: tl.tensor, TRAITS: tl.constexpr) -> Any:
    """The rows of the `tile`-th tile from the top."""
    row = tl.cast(tile, tl.int64) * TRAITS.rows + tl.arange(0, TRAITS.rows)
    outer = tl.zeros_like(row)
    middle = tl.zeros_like(row)
    inner = row
    if TRAITS.dims > 1:
        middle = row // inners
        inner = row - middle * inners
    if TRAITS.dims > 2:
        outer = middle // middles
        middle -= outer * middles
    return RowIndex(outer, middle, inner, row < count)


@triton.jit
def split_tile(tile: tl.tensor, TRAITS: tl.constexpr) -> Any:
    """For tiles that are numbered across the rows first: which it is from the top, and its channels."""
    ACROSS: tl.constexpr = (TRAITS.size + TRAITS.channels - 1) // TRAITS.channels
    return tile // ACROSS, tl.cast(tile % ACROSS, tl.int64) * TRAITS.channels + tl.arange(0, TRAITS.channels)


@triton.jit
def tile_at(rows: tl.tuple, row: tl.tuple, channels: tl.tensor) -> Any:
    starts = row.outer * rows.outer_stride + row.middle * rows.middle_stride + row.inner * rows.inner_stride
    return rows.data + starts[:, None] + channels.to(tl.int64)[None, :] * rows.element_stride


@triton.jit
def inside(row: tl.tuple, channels: tl.tensor, SIZE: tl.constexpr) -> Any:
    return row.exists[:, None] & (channels < SIZE)[None, :]


@triton.jit
def load_tile(rows: tl.tuple, row: tl.tuple, channels: tl.tensor, exists: tl.tensor) -> Any:
    return tl.load(tile_at(rows, row, channels), exists, other=0).to(tl.float32)
