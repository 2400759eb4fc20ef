"""Norm, rotation and cache write, or any part of them.

A program owns a few heads of one token's query, key or value, so they share one read of the angles. It
holds both elements of each pair, which makes a rotation in place safe.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from opreg_triton.kernels.common import Place, await_inputs, channels_at, element, head_at, only_if, scale_of
from opreg_triton.kernels.float8 import is_float8, quantised
from opreg_triton.kernels.packed import store_encoded
from opreg_triton.views import Vector

FLOAT32_TINY = tl.constexpr(2.0**-126)


class Angles(NamedTuple):
    """Pointers to a token's cosine and sine for each pair, and whether the table has them."""

    cos: tl.tensor
    sin: tl.tensor
    exist: tl.tensor


class Route(NamedTuple):
    """Where a token's heads come from and go to."""

    source: Place
    destination: Place
    is_kept: tl.tensor  # false for a slot that is not written
    mark: Any  # the byte that tells the host of a lost write


class Rows(NamedTuple):
    """Pointers to the heads that a program owns."""

    pointers: tl.tensor
    exist: tl.tensor


@triton.jit(
    do_not_specialize=["axis_stride", "outer_stride", "inners", "table_rows", "mapped", "cache_blocks"],
    do_not_specialize_on_alignment=["positions", "slots", "mark"],
)
def preamble(
    query: tl.tuple,
    key: tl.tuple,
    value: tl.tuple,
    query_heads: tl.tensor,
    kv_heads: tl.tensor,
    norm: tl.tuple,
    positions: tl.tensor,
    inner_stride: tl.tensor,
    table: tl.tuple,
    slots: tl.tensor,
    slot_stride: tl.tensor,
    mark: tl.tensor,
    axis_stride: tl.tensor,
    outer_stride: tl.tensor,
    inners: tl.tensor,
    table_rows: tl.tensor,
    mapped: tl.tensor,
    cache_blocks: tl.tensor,
    TRAITS: tl.constexpr,
) -> None:
    """`query`, `key` and `value` are each a `preamble.Part` or None. Only the first `mapped` tokens have a slot."""
    FIRST_OF_KEY: tl.constexpr = TRAITS.query_programs
    FIRST_OF_VALUE: tl.constexpr = FIRST_OF_KEY + TRAITS.key_programs
    PROGRAMS: tl.constexpr = FIRST_OF_VALUE + TRAITS.value_programs
    HEADS: tl.constexpr = TRAITS.program_heads
    token = tl.program_id(0) // PROGRAMS
    program = tl.program_id(0) % PROGRAMS
    source = Place(token // inners, token % inners) if slots is None else Place(0, token)
    await_inputs(TRAITS.sm)

    unmoved = Route(source, source, token >= 0, ())
    route = unmoved
    if slots is not None:
        slot = element(Vector(slots, slot_stride), token, token < mapped)
        block = slot // TRAITS.block_size
        is_kept = (token < mapped) & (slot >= 0) & (block < cache_blocks)
        route = Route(source, Place(block, slot % TRAITS.block_size), is_kept, mark)
        tl.store(mark, 1, (token < mapped) & (block >= cache_blocks))
    angles = None
    if TRAITS.pairs > 0:
        position = positions + source.inner.to(tl.int64) * inner_stride + tl.cast(source.outer, tl.int64) * outer_stride
        angles = _angles(position, axis_stride, table, table_rows, TRAITS)

    if program < FIRST_OF_KEY:
        if TRAITS.query_programs > 0:
            head = program * HEADS + tl.arange(0, HEADS)
            _move(query, unmoved, head, query_heads, angles, norm, TRAITS.head_size, TRAITS.is_inplace, 0, TRAITS)
    elif program < FIRST_OF_VALUE:
        if TRAITS.key_programs > 0:
            head = (program - FIRST_OF_KEY) * HEADS + tl.arange(0, HEADS)
            STAYS: tl.constexpr = TRAITS.is_inplace and slots is None
            _move(key, route, head, kv_heads, angles, norm, TRAITS.head_size, STAYS, TRAITS.key_bits, TRAITS)
    elif TRAITS.value_programs > 0:
        value_head = (program - FIRST_OF_VALUE) * TRAITS.value_heads + tl.arange(0, TRAITS.value_heads)
        _move(value, route, value_head, kv_heads, None, norm, TRAITS.value_size, False, TRAITS.value_bits, TRAITS)


@triton.jit
def _angles(at: tl.tensor, axis_stride: tl.tensor, table: tl.tuple, table_rows: tl.tensor, TRAITS: tl.constexpr) -> Any:
    """`at` points to the token's position."""
    PAIRS: tl.constexpr = TRAITS.pairs
    pair = tl.arange(0, triton.next_power_of_2(PAIRS))
    position = tl.load(at).to(tl.int64)
    is_known = (position >= 0) & (position < table_rows)
    if TRAITS.has_axes:
        height = tl.load(at + axis_stride)
        width = tl.load(at + axis_stride + axis_stride)
        is_known &= (height >= 0) & (height < table_rows) & (width >= 0) & (width < table_rows)
        if TRAITS.is_interleaved:
            is_height = (pair % 3 == 1) & (pair < 3 * TRAITS.height_pairs)
            is_width = (pair % 3 == 2) & (pair < 3 * TRAITS.width_pairs)
        else:
            is_height = pair >= PAIRS - TRAITS.height_pairs - TRAITS.width_pairs
            is_width = pair >= PAIRS - TRAITS.width_pairs
        position = tl.where(is_width, width, tl.where(is_height, height, position))
    cos = table.data + position * table.row_stride + pair.to(tl.int64) * table.column_stride
    return Angles(cos, cos + tl.cast(table.column_stride, tl.int64) * PAIRS, only_if(is_known, pair < PAIRS))


@triton.jit
def _move(
    part: tl.tuple,
    route: tl.tuple,
    head: tl.tensor,
    heads: tl.tensor,
    angles: tl.tuple,
    norm: tl.tuple,
    SIZE: tl.constexpr,
    STAYS: tl.constexpr,
    BITS: tl.constexpr,
    TRAITS: tl.constexpr,
) -> None:
    """Load heads, normalise and rotate them, and store them. STAYS says that they return to the same memory."""
    PAIRS: tl.constexpr = 0 if angles is None else TRAITS.pairs
    PADDED_PAIRS: tl.constexpr = triton.next_power_of_2(PAIRS + (PAIRS == 0))
    MOVES_REST: tl.constexpr = 2 * PAIRS < SIZE and (len(part.norm) > 0 or not STAYS)  # the elements in no pair
    exists = head < heads
    rows = Rows(head_at(part.source, route.source.outer, route.source.inner, head), exists)
    squares = tl.zeros(head.shape, tl.float32)
    if PAIRS > 0:
        pair = tl.arange(0, PADDED_PAIRS)
        paired = tl.arange(0, 2 * PADDED_PAIRS)
        if TRAITS.is_neox:
            x = _load(part, rows, pair, pair < PAIRS)
            y = _load(part, rows, PAIRS + pair, pair < PAIRS)
        else:
            both = _load(part, rows, paired, paired < 2 * PAIRS)
            x, y = tl.split(tl.reshape(both, (TRAITS.program_heads, PADDED_PAIRS, 2)))
        cos = tl.load(angles.cos[None, :], angles.exist[None, :], other=float("nan")).to(tl.float32)
        sin = tl.load(angles.sin[None, :], angles.exist[None, :], other=float("nan")).to(tl.float32)
        squares += tl.sum(x * x + y * y, 1)
    if MOVES_REST:
        unpaired = 2 * PAIRS + tl.arange(0, triton.next_power_of_2(SIZE - 2 * PAIRS))
        rest = _load(part, rows, unpaired, unpaired < SIZE)
        squares += tl.sum(rest * rest, 1)

    if len(part.norm) > 0:
        factor = tl.rsqrt(squares / SIZE + norm.eps)[:, None]
        if PAIRS > 0:
            x_channel = pair if TRAITS.is_neox else 2 * pair
            y_channel = PAIRS + pair if TRAITS.is_neox else 2 * pair + 1
            x = x * factor * _weights(part, norm, x_channel, pair < PAIRS)
            y = y * factor * _weights(part, norm, y_channel, pair < PAIRS)
        if MOVES_REST:
            rest = rest * factor * _weights(part, norm, unpaired, unpaired < SIZE)

    pointers = head_at(part.destination, route.destination.outer, route.destination.inner, head)
    rows = Rows(pointers, only_if(route.is_kept, exists))
    scale = scale_of(part.scale, head, exists)
    if len(part.scale) > 1:  # a tensor, which nobody has checked
        is_sound = (scale >= FLOAT32_TINY) & (scale < float("inf"))
        tl.store(route.mark + tl.zeros_like(head), 1, rows.exist & ~is_sound)
    if PAIRS > 0:
        rotated_x = x * cos - y * sin
        rotated_y = y * cos + x * sin
    if BITS > 0:  # a packed row is stored whole
        channel = tl.broadcast_to(
            tl.arange(0, triton.next_power_of_2(SIZE))[None, :], (head.shape[0], triton.next_power_of_2(SIZE))
        )
        whole = tl.zeros(channel.shape, tl.float32)
        if MOVES_REST:
            whole = tl.gather(rest, tl.minimum(tl.maximum(channel - 2 * PAIRS, 0), rest.shape[1] - 1), 1)
        if PAIRS > 0:
            own_pair = channel % PAIRS if TRAITS.is_neox else channel // 2 % PAIRS
            is_x = channel < PAIRS if TRAITS.is_neox else channel % 2 == 0
            turned = tl.where(is_x, tl.gather(rotated_x, own_pair, 1), tl.gather(rotated_y, own_pair, 1))
            whole = tl.where(channel < 2 * PAIRS, turned, whole)
        whole = whole.to(part.source.data.dtype.element_ty).to(tl.float32)
        store_encoded(part.destination, route.destination, head, rows.exist, whole, SIZE, BITS, TRAITS.block_size)
    elif PAIRS > 0:
        if TRAITS.is_neox:
            _store(part, rows, pair, pair < PAIRS, rotated_x, scale, TRAITS.sm)
            _store(part, rows, PAIRS + pair, pair < PAIRS, rotated_y, scale, TRAITS.sm)
        else:
            _store(part, rows, paired, paired < 2 * PAIRS, tl.interleave(rotated_x, rotated_y), scale, TRAITS.sm)
    if MOVES_REST and BITS == 0:
        _store(part, rows, unpaired, unpaired < SIZE, rest, scale, TRAITS.sm)


@triton.jit
def _load(part: tl.tuple, rows: tl.tuple, channels: tl.tensor, channel_exists: tl.tensor) -> Any:
    is_inside = rows.exist[:, None] & channel_exists[None, :]
    return tl.load(channels_at(rows.pointers, part.source, channels), is_inside, other=0).to(tl.float32)


@triton.jit
def _store(
    part: tl.tuple,
    rows: tl.tuple,
    channels: tl.tensor,
    channel_exists: tl.tensor,
    values: tl.tensor,
    scale: tl.tensor,
    SM: tl.constexpr,
) -> None:
    STORED: tl.constexpr = part.destination.data.dtype.element_ty
    values = values.to(part.source.data.dtype.element_ty)
    if is_float8(STORED):
        values = quantised(values, scale[:, None], STORED, SM)
    is_inside = rows.exist[:, None] & channel_exists[None, :]
    tl.store(channels_at(rows.pointers, part.destination, channels), values, is_inside)


@triton.jit
def _weights(part: tl.tuple, norm: tl.tuple, channels: tl.tensor, exists: tl.tensor) -> Any:
    return (norm.weight_offset + element(part.norm, channels, exists).to(tl.float32))[None, :]
