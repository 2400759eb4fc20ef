"""Joining results of attention over disjoint keys."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from opreg_triton.kernels.common import INFINITY, LOG2_E, await_inputs, channels_at, head_at
from opreg_triton.kernels.softmax import LOWEST_FLOAT32, lowest, weight
from opreg_triton.views import BAND_ROWS, ROW_TAIL

BAND = tl.constexpr(BAND_ROWS)
TAIL = tl.constexpr(ROW_TAIL)
FEW = tl.constexpr(4)  # parts


class Header(NamedTuple):
    """The first row of a program's area in the workspace. Each further row is a result, and then its log sum."""

    parts: tl.tensor  # of the tile; with 1, the results are in the output already
    part: tl.tensor
    rows: tl.tensor
    first_row: tl.tensor  # in the sequence
    outer: tl.tensor  # the Place of the sequence's first query
    inner: tl.tensor


class Band(NamedTuple):
    """Some rows of a tile. The programs of its parts take turns at them."""

    header: Header
    start: tl.tensor
    stop: tl.tensor
    first_area: tl.tensor  # that of part 0
    part_stride: tl.tensor
    kv_head: tl.tensor


@triton.jit
def area_of(workspace: tl.tensor, program: tl.tensor, area_rows: tl.tensor, CHANNELS: tl.constexpr) -> Any:
    return workspace + program.to(tl.int64) * area_rows * (CHANNELS + TAIL)


@triton.jit
def store_header(area: tl.tensor, header: tl.tuple) -> None:
    for field in tl.static_range(len(header)):
        tl.store(area.to(tl.pointer_type(tl.int32)) + field, header[field])


@triton.jit
def store_part(area: tl.tensor, out: tl.tensor, log_sum: tl.tensor, exists: tl.tensor) -> None:
    CHANNELS: tl.constexpr = out.shape[1]
    rows = area + (1 + tl.arange(0, out.shape[0])) * (CHANNELS + TAIL)
    tl.store(rows[:, None] + tl.arange(0, CHANNELS)[None, :], out, exists[:, None])
    tl.store((rows + CHANNELS).to(tl.pointer_type(log_sum.dtype)), log_sum, exists)


@triton.jit(do_not_specialize=["queries", "area_rows"])
def merge_parts(
    out: tl.tuple, lse: tl.tensor, workspace: tl.tensor, queries: tl.tensor, area_rows: tl.tensor, TRAITS: tl.constexpr
) -> None:
    """Each program of `attention` has one here, of a single warp, for each BAND of its rows.

    Most find that their tile was not split. The others have about as much to load, however many parts the tile has.
    """
    bands = tl.cdiv(area_rows - 1, BAND)
    program = tl.program_id(0) // bands
    area = area_of(workspace, program, area_rows, TRAITS.channels)
    await_inputs(TRAITS.sm)

    header = _load_header(area)
    if header.parts == 1:
        return
    start = tl.program_id(0) % bands * BAND
    part_stride = area_rows.to(tl.int64) * TRAITS.kv_heads * (TRAITS.channels + TAIL)
    stop = tl.minimum(start + BAND, header.rows)
    band = Band(header, start, stop, area - header.part * part_stride, part_stride, program % TRAITS.kv_heads)
    if header.parts <= FEW:
        _merge_rows(out, lse, queries, band, TRAITS)
    elif header.parts <= 2 * BAND:
        _merge_pieces(out, lse, queries, band, 1, TRAITS)
    else:
        _merge_pieces(out, lse, queries, band, 4, TRAITS)


@triton.jit
def _load_header(area: tl.tensor) -> Any:
    at = area.to(tl.pointer_type(tl.int32))
    return Header(tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3), tl.load(at + 4), tl.load(at + 5))


@triton.jit
def _merge_rows(out: tl.tuple, lse: tl.tensor, queries: tl.tensor, band: tl.tuple, TRAITS: tl.constexpr) -> None:
    """For FEW parts: all of this program's rows at once."""
    CHANNELS: tl.constexpr = TRAITS.channels
    row = band.start + band.header.part + tl.arange(0, BAND // 2)[:, None] * band.header.parts
    channels = tl.arange(0, CHANNELS)[None, :]
    accumulator = tl.zeros([BAND // 2, CHANNELS], tl.float32)
    row_max = lowest(row.shape, tl.float64 if TRAITS.has_float64_log_sums else tl.float32)
    row_sum = tl.zeros(row.shape, tl.float32)
    for part in tl.static_range(FEW):
        exists = row < tl.where(part < band.header.parts, band.stop, 0)
        rows = band.first_area + part * band.part_stride + (1 + row) * (CHANNELS + TAIL)
        log_sums = tl.load((rows + CHANNELS).to(tl.pointer_type(row_max.dtype)), exists, other=-INFINITY)
        new_max = tl.maximum(row_max, log_sums)
        weights = weight(log_sums, new_max)
        kept = weight(row_max, new_max)
        accumulator = accumulator * kept + tl.load(rows + channels, exists, other=0) * weights
        row_max = new_max
        row_sum = row_sum * kept + weights
    _store_merged(out, lse, queries, band, row, channels, accumulator, row_max, row_sum, TRAITS)


@triton.jit
def _merge_pieces(
    out: tl.tuple, lse: tl.tensor, queries: tl.tensor, band: tl.tuple, PIECES: tl.constexpr, TRAITS: tl.constexpr
) -> None:
    """For more parts: many of them at once, for one of a row's PIECES."""
    WIDTH: tl.constexpr = TRAITS.channels // PIECES
    parts = band.header.parts
    for piece in range(band.start * PIECES + band.header.part, band.stop * PIECES, parts):
        row = piece // PIECES
        channels = piece % PIECES * WIDTH + tl.arange(0, WIDTH)
        accumulator = tl.zeros([WIDTH], tl.float32)
        row_max = lowest(row.shape, tl.float64 if TRAITS.has_float64_log_sums else tl.float32)
        row_sum = tl.zeros([], tl.float32)
        for start in range(0, parts, BAND * PIECES):
            part = start + tl.arange(0, BAND * PIECES)
            exists = part < parts
            rows = band.first_area + part * band.part_stride + (1 + row) * (TRAITS.channels + TAIL)
            log_sums = tl.load((rows + TRAITS.channels).to(tl.pointer_type(row_max.dtype)), exists, other=-INFINITY)
            outs = tl.load(rows[:, None] + channels[None, :], exists[:, None], other=0)
            new_max = tl.maximum(row_max, tl.max(log_sums))
            weights = weight(log_sums, new_max)
            kept = weight(row_max, new_max)
            accumulator = accumulator * kept + tl.sum(outs * weights[:, None], 0)
            row_max = new_max
            row_sum = row_sum * kept + tl.sum(weights)
        _store_merged(out, lse, queries, band, row, channels, accumulator, row_max, row_sum, TRAITS)


@triton.jit
def _store_merged(
    out: tl.tuple,
    lse: tl.tensor,
    queries: tl.tensor,
    band: tl.tuple,
    row: tl.tensor,
    channels: tl.tensor,
    accumulator: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    TRAITS: tl.constexpr,
) -> None:
    """`row` is one row of the tile, or a column of them. All pieces of a row store the same lse."""
    header = band.header
    divisor = tl.where(row_sum == 0, 1.0, row_sum)
    token = header.inner + (header.first_row + row) // TRAITS.group
    head = band.kv_head * TRAITS.group + (header.first_row + row) % TRAITS.group
    at = head_at(out, header.outer, token, head) + channels.to(tl.int64) * out.element_stride
    tl.store(at, accumulator * (1 / divisor), channels < tl.where(row < band.stop, TRAITS.size, 0))
    if lse is not None:
        index = (header.outer.to(tl.int64) * queries + token) * (TRAITS.kv_heads * TRAITS.group) + head
        log_sum = tl.where(row_sum == 0, -INFINITY, (row_max + tl.log2(divisor)) / LOG2_E)
        tl.store(lse + index, log_sum, row < band.stop)


@triton.jit(do_not_specialize=["rows"])
def merge_two(
    out_a: tl.tuple,
    lse_a: tl.tuple,
    out_b: tl.tuple,
    lse_b: tl.tuple,
    out: tl.tensor,
    lse: tl.tensor,
    rows: tl.tensor,
    TRAITS: tl.constexpr,
) -> None:
    """A program owns a few (token, head) pairs. An empty part's `out` may hold anything."""
    SIZE: tl.constexpr = TRAITS.size
    row = tl.program_id(0).to(tl.int64) * TRAITS.program_rows + tl.arange(0, TRAITS.program_rows)
    token = row // TRAITS.heads
    head = row % TRAITS.heads
    channels = tl.arange(0, triton.next_power_of_2(SIZE))
    is_inside = (row < rows)[:, None] & (channels < SIZE)[None, :]
    await_inputs(TRAITS.sm)

    a = tl.load(channels_at(head_at(out_a, 0, token, head), out_a, channels), is_inside).to(tl.float32)
    b = tl.load(channels_at(head_at(out_b, 0, token, head), out_b, channels), is_inside).to(tl.float32)
    log_a = _load_lse(head_at(lse_a, 0, token, head), row < rows)
    log_b = _load_lse(head_at(lse_b, 0, token, head), row < rows)
    row_max = tl.maximum(log_a, log_b)
    row_max = tl.where(row_max == -INFINITY, LOWEST_FLOAT32, row_max)
    weight_a = tl.exp(log_a - row_max)
    weight_b = tl.exp(log_b - row_max)
    row_sum = weight_a + weight_b
    divisor = tl.where(row_sum == 0, 1.0, row_sum)
    a = tl.where((log_a == -INFINITY)[:, None], 0, a) * (weight_a / divisor)[:, None]
    b = tl.where((log_b == -INFINITY)[:, None], 0, b) * (weight_b / divisor)[:, None]
    tl.store(out + row[:, None] * SIZE + channels[None, :], a + b, is_inside)
    tl.store(lse + row, tl.where(row_sum == 0, -INFINITY, row_max + tl.log(divisor)), row < rows)


@triton.jit
def _load_lse(pointers: tl.tensor, exists: tl.tensor) -> Any:
    """FlashAttention-2 marks an empty part with +inf, and opreg with -inf."""
    lse = tl.load(pointers, exists, other=0)
    return tl.where(lse == INFINITY, -INFINITY, lse)
