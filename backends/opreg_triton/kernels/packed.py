"""The rows of a packed cache, as opreg_reference/formats.py defines them. BITS is 0 for a cache of floats.

A `Heads` of such a cache leads to a row's codes. Its block's headers follow the block's last row.
"""

from typing import Any

import triton
import triton.language as tl

from opreg_reference import formats
from opreg_triton.kernels.common import INFINITY, head_at

HIGH_SIGNS, LOW_SIGNS = map(tl.constexpr, divmod(formats.SIGNS, 2**64))
SMALLEST_STEP = tl.constexpr(formats.SMALLEST_STEP)
UNIT_SHARE = tl.constexpr(formats.UNIT_SHARE)
ROUNDER = tl.constexpr(3.0 * 2**22)  # a sum with it has no fraction, and ends in the whole number


@triton.jit
def rotated(rows: tl.tensor, FIRST: tl.constexpr, SIZE: tl.constexpr) -> Any:
    """`rows` are float32, and hold the channels from FIRST of heads that have SIZE."""
    PART: tl.constexpr = min(SIZE & -SIZE, 128)
    return _hadamard(rows * (_signs(FIRST + tl.arange(0, rows.shape[1])) * (1 / PART))[None, :], PART)


@triton.jit
def unrotated(rows: tl.tensor, SIZE: tl.constexpr) -> Any:
    return _hadamard(rows, min(SIZE & -SIZE, 128)) * _signs(tl.arange(0, rows.shape[1]))[None, :]


@triton.jit
def saturated(x: tl.tensor, DTYPE: tl.constexpr) -> Any:
    """Still in float32."""
    LIMIT: tl.constexpr = 65504.0 if DTYPE.is_fp16() else (2 - 2.0**-DTYPE.fp_mantissa_width) * 2.0**127
    return tl.where(x > LIMIT, LIMIT, tl.where(x < -LIMIT, -LIMIT, x))


@triton.jit
def load_decoded(
    cache: tl.tuple,
    place: tl.tuple,
    head: tl.tensor,
    exists: tl.tensor,
    FIRST: tl.constexpr,
    COUNT: tl.constexpr,
    SIZE: tl.constexpr,
    BITS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> Any:
    """[rows, COUNT] channels from FIRST on, in float32 and still rotated. What does not exist is 0."""
    at = (FIRST * BITS // 8 + tl.arange(0, COUNT * BITS // 8))[None, :]
    is_inside = exists[:, None] & (at < SIZE * BITS // 8)
    codes = tl.load(head_at(cache, place.outer, place.inner, head)[:, None] + at, is_inside, other=0)
    codes = codes.to(tl.int8, bitcast=True).to(tl.int32)
    if BITS == 4:
        codes = tl.interleave(codes << 28 >> 28, codes >> 4)
    header = _header_at(cache, place, head, BLOCK_SIZE)
    step, offset = _load_bfloat16(header, exists), _load_bfloat16(header + 2, exists)
    elements = offset[:, None] + codes.to(tl.float32) * step[:, None]
    if FIRST + COUNT > SIZE:
        elements = tl.where((FIRST + tl.arange(0, COUNT) < SIZE)[None, :], elements, 0.0)
    return elements


@triton.jit
def store_encoded(
    cache: tl.tuple,
    place: tl.tuple,
    head: tl.tensor,
    exists: tl.tensor,
    x: tl.tensor,
    SIZE: tl.constexpr,
    BITS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """`x` is float32 [rows, channels]. The kernel must not fuse products and sums."""
    HALF: tl.constexpr = 2 ** (BITS - 1)
    LEVELS: tl.constexpr = 2**BITS - 1
    if BITS == 4:
        x = rotated(x, 0, SIZE)
    is_real = (tl.arange(0, x.shape[1]) < SIZE)[None, :]
    x = tl.where(x == x, x, INFINITY)
    low, high = tl.min(tl.where(is_real, x, INFINITY), 1), tl.max(tl.where(is_real, x, -INFINITY), 1)
    if BITS == 4:
        step, offset = _span_of_4_bits(low, high)
    else:
        step, offset = _span_of_8_bits(low, high)
    is_finite = (low > -INFINITY) & (high < INFINITY) & (step < INFINITY)
    steps = (x - offset[:, None]) * tl.div_rn(tl.full(step.shape, 1, tl.float32), step)[:, None]
    with_code_last = tl.minimum(tl.maximum(steps, -HALF), HALF - 1) + ROUNDER
    codes = tl.where(is_finite[:, None], with_code_last.to(tl.int32, bitcast=True) & LEVELS, 0)
    if BITS == 4:
        even, odd = tl.split(tl.reshape(codes, (x.shape[0], x.shape[1] // 2, 2)))
        codes = even | odd << 4
    at = tl.arange(0, codes.shape[1])[None, :]
    rows = head_at(cache, place.outer, place.inner, head)
    tl.store(rows[:, None] + at, codes.to(tl.uint8), exists[:, None] & (at < SIZE * BITS // 8))
    word = offset.to(tl.int32, bitcast=True) | (step.to(tl.int32, bitcast=True) >> 16 & 0xFFFF)
    byte = tl.arange(0, 4)[None, :]
    header = tl.where(is_finite, word, 0x7FC07FC0)[:, None] >> 8 * byte
    tl.store(_header_at(cache, place, head, BLOCK_SIZE)[:, None] + byte, header.to(tl.uint8), exists[:, None])


@triton.jit
def _span_of_8_bits(low: tl.tensor, high: tl.tensor) -> Any:
    offset = high * (128 / 255) + low * (127 / 255)
    offset = _rounded(tl.where(offset == 0, 0.0, offset))
    step = tl.maximum((high - offset) * (1 / 127), (offset - low) * (1 / 128))
    return _rounded(tl.maximum(step, SMALLEST_STEP)), offset


@triton.jit
def _span_of_4_bits(low: tl.tensor, high: tl.tensor) -> Any:
    exponent = tl.maximum(tl.maximum(high, -low) * UNIT_SHARE, SMALLEST_STEP).to(tl.int32, bitcast=True) & 0x7F800000
    unit, reciprocal = exponent.to(tl.float32, bitcast=True), (0x7F000000 - exponent).to(tl.float32, bitcast=True)
    low, high = low * reciprocal, high * reciprocal
    step = tl.maximum(tl.ceil((high - low) * (1 / 16)), 1.0)
    return step * unit, ((high + low + step) * 0.5 + ROUNDER - ROUNDER) * unit


@triton.jit
def _header_at(cache: tl.tuple, place: tl.tuple, head: tl.tensor, BLOCK_SIZE: tl.constexpr) -> Any:
    return head_at(cache, place.outer, BLOCK_SIZE, head) + 4 * place.inner


@triton.jit
def _load_bfloat16(at: tl.tensor, exists: tl.tensor) -> Any:
    """From any address."""
    low, high = tl.load(at, exists, other=0).to(tl.int32), tl.load(at + 1, exists, other=0).to(tl.int32)
    return (low << 16 | high << 24).to(tl.float32, bitcast=True)


@triton.jit
def _rounded(x: tl.tensor) -> Any:
    """To the nearest bfloat16, which Triton's interpreter would not find."""
    bits = x.to(tl.int32, bitcast=True)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16 << 16).to(tl.float32, bitcast=True)


@triton.jit
def _signs(channels: tl.tensor) -> Any:
    high, low = tl.full(channels.shape, HIGH_SIGNS, tl.int64), tl.full(channels.shape, LOW_SIGNS, tl.int64)
    return tl.where((tl.where((channels & 64) != 0, high, low) >> (channels & 63).to(tl.int64) & 1) != 0, -1.0, 1.0)


@triton.jit
def _hadamard(rows: tl.tensor, PART: tl.constexpr) -> Any:
    channels = tl.broadcast_to(tl.arange(0, rows.shape[1])[None, :], rows.shape)
    for stage in tl.static_range(7):
        if 1 << stage < PART:
            other = tl.gather(rows, channels ^ (1 << stage), 1)
            rows = tl.where((channels & (1 << stage)) == 0, rows + other, other - rows)
    return rows
