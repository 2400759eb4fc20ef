"""Norm, rotation and cache write, or any part of them.

A program owns HEADS heads of one token's query, key or value, so they share one read of the angles. It
holds both lanes of each pair, which makes a rotation in place safe.
"""

from typing import Any

import triton
import triton.language as tl

from opreg_triton.kernels.common import await_inputs, element, head_at, lanes_at, scale_of


@triton.jit(do_not_specialize=["axis_stride", "outer_stride", "inners", "table_rows", "mapped", "blocks"])
def preamble(
    query: tl.tuple = None,
    key: tl.tuple = None,
    value: tl.tuple = None,
    positions: tl.tensor = None,
    axis_stride: tl.tensor = 0,
    outer_stride: tl.tensor = 0,
    inner_stride: tl.tensor = 0,
    inners: tl.tensor = 1,
    table: tl.tuple = None,
    table_rows: tl.tensor = 0,
    slots: tl.tuple = None,
    mapped: tl.tensor = 0,
    blocks: tl.tensor = 0,
    eps: tl.tensor = 0.0,
    QUERY_GROUPS: tl.constexpr = 0,
    KEY_GROUPS: tl.constexpr = 0,
    VALUE_GROUPS: tl.constexpr = 0,
    HEADS: tl.constexpr = 1,
    HEAD_SIZE: tl.constexpr = 0,
    VALUE_SIZE: tl.constexpr = 0,
    BLOCK_SIZE: tl.constexpr = 1,
    PAIRS: tl.constexpr = 0,
    NEOX: tl.constexpr = True,
    AXES: tl.constexpr = False,
    HEIGHT: tl.constexpr = 0,
    WIDTH: tl.constexpr = 0,
    INTERLEAVED: tl.constexpr = False,
    INPLACE: tl.constexpr = False,
    SM: tl.constexpr = 0,
) -> None:
    GROUPS: tl.constexpr = QUERY_GROUPS + KEY_GROUPS + VALUE_GROUPS
    token, group = tl.program_id(0) // GROUPS, tl.program_id(0) % GROUPS
    source = (token // inners, token % inners) if slots is None else (0, token)
    await_inputs(SM)

    destination, is_kept = source, token >= 0
    if slots is not None:
        slot = element(slots, token, token < mapped)
        is_kept = (token < mapped) & (slot >= 0) & (slot // BLOCK_SIZE < blocks)
        destination = (slot // BLOCK_SIZE, slot % BLOCK_SIZE)
    angles = ()
    if PAIRS > 0:
        at = positions + source[1].to(tl.int64) * inner_stride + tl.cast(source[0], tl.int64) * outer_stride
        angles = _angles(at, axis_stride, table, table_rows, PAIRS, AXES, HEIGHT, WIDTH, INTERLEAVED)

    if group < QUERY_GROUPS:
        if QUERY_GROUPS > 0:
            head = group * HEADS + tl.arange(0, HEADS)
            _move(query, source, source, head, token >= 0, angles, eps, HEAD_SIZE, PAIRS, NEOX, INPLACE)
    elif group < QUERY_GROUPS + KEY_GROUPS:
        if KEY_GROUPS > 0:
            head = (group - QUERY_GROUPS) * HEADS + tl.arange(0, HEADS)
            STAYS: tl.constexpr = INPLACE and slots is None
            _move(key, source, destination, head, is_kept, angles, eps, HEAD_SIZE, PAIRS, NEOX, STAYS)
    elif VALUE_GROUPS > 0:
        head = (group - QUERY_GROUPS - KEY_GROUPS) * HEADS + tl.arange(0, HEADS)
        _move(value, source, destination, head, is_kept, (), eps, VALUE_SIZE, 0, NEOX, False)


@triton.jit
def _angles(
    at: tl.tensor,
    axis_stride: tl.tensor,
    table: tl.tuple,
    table_rows: tl.tensor,
    PAIRS: tl.constexpr,
    AXES: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> Any:
    """Where the token's cosines and sines lie, and whether the table has them. Its position is `at`."""
    pair = tl.arange(0, triton.next_power_of_2(PAIRS))
    position = tl.load(at).to(tl.int64)
    is_known = (position >= 0) & (position < table_rows)
    if AXES:
        height, width = tl.load(at + axis_stride), tl.load(at + axis_stride + axis_stride)
        is_known &= (height >= 0) & (height < table_rows) & (width >= 0) & (width < table_rows)
        if INTERLEAVED:
            is_height, is_width = (pair % 3 == 1) & (pair < 3 * HEIGHT), (pair % 3 == 2) & (pair < 3 * WIDTH)
        else:
            is_height, is_width = pair >= PAIRS - HEIGHT - WIDTH, pair >= PAIRS - WIDTH
        position = tl.where(is_width, width, tl.where(is_height, height, position))
    data, row_stride, lane_stride = table
    cos = data + position * row_stride + pair.to(tl.int64) * lane_stride
    return cos, cos + tl.cast(lane_stride, tl.int64) * PAIRS, is_known & (pair < PAIRS)


@triton.jit
def _move(
    part: tl.tuple,
    source: tl.tuple,
    destination: tl.tuple,
    head: tl.tensor,
    is_kept: tl.tensor,
    angles: tl.tuple,
    eps: tl.tensor,
    SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    NEOX: tl.constexpr,
    STAYS: tl.constexpr,
) -> None:
    """`source` and `destination` are (outer, inner). STAYS says that they are the same memory."""
    rows = head_at(part.source, source[0], source[1], head)
    exists = head < part.heads[0]
    PASSES: tl.constexpr = 2 * PAIRS < SIZE and (len(part.norm) > 0 or not STAYS)
    WIDE: tl.constexpr = triton.next_power_of_2(PAIRS + (PAIRS == 0))
    squares = tl.zeros(head.shape, tl.float32)
    if PAIRS > 0:
        pair, lane = tl.arange(0, WIDE), tl.arange(0, 2 * WIDE)
        if NEOX:
            x = _load(part, rows, exists, pair, pair < PAIRS)
            y = _load(part, rows, exists, PAIRS + pair, pair < PAIRS)
        else:
            x, y = tl.split(tl.reshape(_load(part, rows, exists, lane, lane < 2 * PAIRS), (head.shape[0], WIDE, 2)))
        cos = tl.load(angles[0][None, :], angles[2][None, :], other=float("nan")).to(tl.float32)
        sin = tl.load(angles[1][None, :], angles[2][None, :], other=float("nan")).to(tl.float32)
        squares += tl.sum(x * x + y * y, 1)
    if PASSES:
        other = 2 * PAIRS + tl.arange(0, triton.next_power_of_2(SIZE - 2 * PAIRS))
        rest = _load(part, rows, exists, other, other < SIZE)
        squares += tl.sum(rest * rest, 1)
    if len(part.norm) > 0:
        factor = tl.rsqrt(squares / SIZE + eps)[:, None]
        first, second = (pair, PAIRS + pair) if NEOX else (2 * pair, 2 * pair + 1)
        x = x * factor * element(part.norm, first, pair < PAIRS).to(tl.float32)[None, :]
        y = y * factor * element(part.norm, second, pair < PAIRS).to(tl.float32)[None, :]
        if PASSES:
            rest = rest * factor * element(part.norm, other, other < SIZE).to(tl.float32)[None, :]

    rows, exists = head_at(part.destination, destination[0], destination[1], head), exists & is_kept
    if PAIRS > 0:
        x, y = x * cos - y * sin, y * cos + x * sin
        if NEOX:
            _store(part, rows, head, exists, pair, pair < PAIRS, x)
            _store(part, rows, head, exists, PAIRS + pair, pair < PAIRS, y)
        else:
            _store(part, rows, head, exists, lane, lane < 2 * PAIRS, tl.interleave(x, y))
    if PASSES:
        _store(part, rows, head, exists, other, other < SIZE, rest)


@triton.jit
def _load(part: tl.tuple, rows: tl.tensor, row_exists: tl.tensor, lanes: tl.tensor, lane_exists: tl.tensor) -> Any:
    mask = row_exists[:, None] & lane_exists[None, :]
    return tl.load(lanes_at(rows, part.source, lanes), mask, other=0).to(tl.float32)


@triton.jit
def _store(
    part: tl.tuple,
    rows: tl.tensor,
    head: tl.tensor,
    row_exists: tl.tensor,
    lanes: tl.tensor,
    lane_exists: tl.tensor,
    values: tl.tensor,
) -> None:
    values = values.to(part.source.data.dtype.element_ty)
    if rows.dtype.element_ty.is_fp8():
        LIMIT: tl.constexpr = 57344.0 if rows.dtype.element_ty.is_fp8e5() else 448.0
        scaled = tl.div_rn(values.to(tl.float32), scale_of(part.scale, head, head < part.heads[0])[:, None])
        values = tl.clamp(scaled, -LIMIT, LIMIT, tl.PropagateNan.ALL)
    tl.store(lanes_at(rows, part.destination, lanes), values, row_exists[:, None] & lane_exists[None, :])
