"""Finding the slots of a step's new tokens. Whatever the indices hold, no access is out of range.

In `locate_tokens` a program owns a run of tokens. In `append` it owns one head of one row: of the query, the key and
the value alike. In both, the program with the number of a sequence also checks that sequence's bounds.
"""

from typing import Any

import triton
import triton.language as tl

from opreg_triton.kernels.common import await_inputs, element, head_at, only_if
from opreg_triton.kernels.float8 import is_float8, quantised
from opreg_triton.views import Vector


@triton.jit
def _bound(bounds: tl.tuple, each: tl.tensor, number: tl.tensor, exists: tl.tensor) -> Any:
    """Without bounds, every sequence has `each` rows."""
    return number * each if bounds.data is None else element(bounds, number, exists).to(tl.int64)


@triton.jit
def _sequence_of(bounds: tl.tuple, each: tl.tensor, sequences: tl.tensor, row: tl.tensor) -> Any:
    """The first sequence that ends behind the row. For padding, that is `sequences`."""
    if bounds.data is None:
        low = tl.minimum(row // tl.maximum(each, 1), sequences)
    else:
        low = row * 0
        high = low + sequences
        span = sequences
        while span > 0:
            middle = (low + high) // 2
            is_later = element(bounds, middle + 1, low < high) <= row
            low, high = tl.where(is_later & (low < high), middle + 1, low), tl.where(is_later, high, middle)
            span = span // 2
    return low


@triton.jit
def _count_rows(
    bounds: tl.tuple, each: tl.tensor, sequence: tl.tensor, exists: tl.tensor, rows: tl.tensor, mark: tl.tensor
) -> Any:
    """A sequence's number of rows. Bounds that do not rise from 0 to at most `rows` leave the mark."""
    begin, end = _bound(bounds, each, sequence, exists), _bound(bounds, each, sequence + 1, exists)
    tl.store(mark + sequence * 0, 1, exists & (((sequence == 0) & (begin != 0)) | (end < begin) | (end > rows)))
    return end - begin


@triton.jit(
    do_not_specialize=["table_stride", "width", "sequences", "tokens", "block_size"],
    do_not_specialize_on_alignment=["table", "kv_lens", "bounds", "mark"],
)
def locate_tokens(
    table: tl.tensor,
    column_stride: tl.tensor,
    kv_lens: tl.tensor,
    kv_lens_stride: tl.tensor,
    bounds: tl.tensor,
    bounds_stride: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    mark: tl.tensor,
    table_stride: tl.tensor,
    width: tl.tensor,
    sequences: tl.tensor,
    tokens: tl.tensor,
    block_size: tl.tensor,
    TRAITS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64) * TRAITS.tokens + tl.arange(0, TRAITS.tokens)
    await_inputs(TRAITS.sm)
    _count_rows(Vector(bounds, bounds_stride), 1, token, token < sequences, tokens, mark)
    sequence = _sequence_of(Vector(bounds, bounds_stride), 1, sequences, token)
    length = element(Vector(kv_lens, kv_lens_stride), sequence, (sequence < sequences) & (token < tokens))
    end = _bound(Vector(bounds, bounds_stride), 1, sequence + 1, length != 0)
    position = tl.where(length != 0, length - end + token, -1)
    column = position // block_size
    block = tl.load(table + sequence * table_stride + column * column_stride, (position >= 0) & (column < width), -1)
    tl.store(mark + token * 0, 1, (length != 0) & (block < 0))
    tl.store(positions + token, tl.maximum(position, 0), token < tokens)
    slot = block.to(tl.int64) * block_size + position % block_size
    tl.store(slots + token, tl.where(block < 0, -1, slot), token < tokens)


@triton.jit
def _row_of(bounds: tl.tuple, each: tl.tensor, sequences: tl.tensor, number: tl.tensor) -> Any:
    """A row's sequence, its index there, and whether it is no padding."""
    sequence = _sequence_of(bounds, each, sequences, number)
    index = number - _bound(bounds, each, sequence, sequence < sequences)
    return sequence, index, (sequence < sequences) & (index >= 0)


@triton.jit
def _head_of(heads: tl.tuple, bounds: tl.tuple, number: tl.tensor, each: tl.tensor, head: tl.tensor) -> Any:
    if bounds.data is None:
        pointer = head_at(heads, number // each, number % each, head)
    else:
        pointer = head_at(heads, 0, number, head)
    return pointer


@triton.jit
def _angle(table: tl.tuple, position: tl.tensor, pair: tl.tensor, exists: tl.tensor) -> Any:
    pointers = table.data + position * table.row_stride + pair.to(tl.int64) * table.column_stride
    return tl.load(pointers, exists, other=float("nan")).to(tl.float32)


@triton.jit
def _move(
    source: tl.tensor,
    source_stride: tl.tensor,
    target: tl.tensor,
    target_stride: tl.tensor,
    angles: tl.tuple,
    angle_rows: tl.tensor,
    position: tl.tensor,
    is_real: tl.tensor,
    SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    TRAITS: tl.constexpr,
) -> None:
    """Copy a head and, unless it is padding, rotate it. Each element fetches its partner for itself."""
    channel = tl.arange(0, triton.next_power_of_2(SIZE))
    values = tl.load(source + channel.to(tl.int64) * source_stride, channel < SIZE)
    if PAIRS > 0:
        turns = only_if(is_real, channel < 2 * PAIRS)
        pair = channel % PAIRS if TRAITS.is_neox else channel // 2
        is_first = channel < PAIRS if TRAITS.is_neox else channel % 2 == 0
        other = channel + tl.where(is_first, 1, -1) * (PAIRS if TRAITS.is_neox else 1)
        partner = tl.load(source + other.to(tl.int64) * source_stride, turns).to(tl.float32)
        is_known = only_if((position >= 0) & (position < angle_rows), turns)
        along = values.to(tl.float32) * _angle(angles[0], position, pair, is_known)
        across = partner * _angle(angles[1], position, pair, is_known)
        values = tl.where(turns, tl.where(is_first, along - across, along + across).to(values.dtype), values)
    if is_float8(target.dtype.element_ty):
        values = quantised(values, tl.full(values.shape, 1, tl.float32), target.dtype.element_ty, TRAITS.sm)
    tl.store(target + channel.to(tl.int64) * target_stride, values, channel < SIZE)


APPEND_COUNTS = ["table_stride", "width", "blocks", "block_size", "angle_rows", "sequences"]


@triton.jit(
    do_not_specialize=[*APPEND_COUNTS, "query_rows", "queries_each", "key_rows", "keys_each"],
    do_not_specialize_on_alignment=["lengths", "starts", "query_bounds", "key_bounds", "table", "mark"],
)
def append(
    query: tl.tuple,
    rotated: tl.tensor,
    key: tl.tuple,
    key_cache: tl.tuple,
    value: tl.tuple,
    value_cache: tl.tuple,
    angles: tl.tuple,
    lengths: tl.tensor,
    lengths_stride: tl.tensor,
    starts: tl.tensor,
    starts_stride: tl.tensor,
    query_bounds: tl.tensor,
    query_bounds_stride: tl.tensor,
    key_bounds: tl.tensor,
    key_bounds_stride: tl.tensor,
    table: tl.tensor,
    column_stride: tl.tensor,
    kv_lens: tl.tensor,
    own_blocks: tl.tensor,
    mark: tl.tensor,
    table_stride: tl.tensor,
    width: tl.tensor,
    blocks: tl.tensor,
    block_size: tl.tensor,
    angle_rows: tl.tensor,
    sequences: tl.tensor,
    query_rows: tl.tensor,
    queries_each: tl.tensor,
    key_rows: tl.tensor,
    keys_each: tl.tensor,
    TRAITS: tl.constexpr,
) -> None:
    """`starts` are the positions from which tokens are rotated, and `angles` the cosines and the sines."""
    SIZE: tl.constexpr = TRAITS.key_size
    task = tl.program_id(0).to(tl.int64)
    number, head = task // TRAITS.heads, task % TRAITS.heads
    await_inputs(TRAITS.sm)
    if task < sequences:
        added = _count_rows(Vector(key_bounds, key_bounds_stride), keys_each, task, task < sequences, key_rows, mark)
        tl.store(kv_lens + task, tl.load(lengths + task * lengths_stride) + added)
        if own_blocks is not None:
            tl.store(own_blocks + task, task)

    if rotated is not None:  # noqa: SIM102  # known at compile time, unlike the next condition
        if number < query_rows:
            owner, step, turns = _row_of(Vector(query_bounds, query_bounds_stride), queries_each, sequences, number)
            at = element(Vector(starts, starts_stride), owner, turns) + step * TRAITS.query_step
            row = _head_of(query, Vector(query_bounds, query_bounds_stride), number, queries_each, head)
            out = rotated + task * SIZE
            _move(row, query.element_stride, out, 1, angles, angle_rows, at, turns, SIZE, TRAITS.pairs, TRAITS)

    if (number < key_rows) & (head < TRAITS.key_heads):
        sequence, index, is_real = _row_of(Vector(key_bounds, key_bounds_stride), keys_each, sequences, number)
        position = element(Vector(lengths, lengths_stride), sequence, is_real) + index
        column, place = position // block_size, position % block_size
        has_room = is_real & (position >= 0) & (column < width)
        if table is None:
            block = sequence
        else:
            block = tl.load(table + sequence * table_stride + column * column_stride, has_room, 0).to(tl.int64)
        tl.store(mark, 1, is_real & (~has_room | (block >= blocks)))
        if has_room & (block >= 0) & (block < blocks):
            _move(
                _head_of(key, Vector(key_bounds, key_bounds_stride), number, keys_each, head),
                key.element_stride,
                head_at(key_cache, block, place, head),
                key_cache.element_stride,
                angles,
                angle_rows,
                tl.load(starts + sequence * starts_stride) + index,
                is_real,
                SIZE,
                TRAITS.pairs,
                TRAITS,
            )
            if TRAITS.value_size > 0:
                source = _head_of(value, Vector(key_bounds, key_bounds_stride), number, keys_each, head)
                target, stride = head_at(value_cache, block, place, head), value_cache.element_stride
                _move(source, value.element_stride, target, stride, (), 0, 0, is_real, TRAITS.value_size, 0, TRAITS)
