"""Float8 on any GPU. A write rounds to nearest, ties to even, saturates, and keeps NaN.

Triton's own cast does that only from sm_90 on, so older GPUs round with integers. Before sm_89 Triton has no e4m3 at
all, and a kernel gets such tensors as int8.
"""

from typing import Any

import triton
import triton.language as tl


@triton.constexpr_function
def is_float8(dtype: tl.dtype) -> bool:
    return bool(dtype.is_fp8() or dtype.is_int8())


@triton.jit
def widened(stored: tl.tensor, DTYPE: tl.constexpr) -> Any:
    """Through float16, since before sm_89 Triton 3.6 cannot convert float8 straight to float32."""
    if stored.dtype.is_int8():
        result = from_e4m3_bits(stored)
    elif stored.dtype.is_fp8():
        result = stored.to(tl.float16)
    else:
        result = stored
    return result.to(DTYPE)


@triton.jit
def from_e4m3_bits(bits: tl.tensor) -> Any:
    """Moved into float16's fields, they stand for 2**-8 of their value, subnormals included."""
    moved = (bits.to(tl.int16) << 7) & ~0x4000  # the sign is extended, and so stands in bit 14 too
    value = moved.to(tl.int16).to(tl.float16, bitcast=True) * 256.0
    return tl.where((bits & 0x7F) == 0x7F, float("nan"), value).to(tl.float16)


@triton.jit
def quantised(values: tl.tensor, scale: tl.tensor, DTYPE: tl.constexpr, SM: tl.constexpr) -> Any:
    LIMIT: tl.constexpr = 57344.0 if DTYPE.is_fp8e5() else 448.0
    scaled = tl.clamp(tl.div_rn(values.to(tl.float32), scale), -LIMIT, LIMIT, tl.PropagateNan.ALL)
    if SM >= 90:
        result = scaled.to(DTYPE)
    else:
        result = (e5m2_bits(scaled) if DTYPE.is_fp8e5() else e4m3_bits(scaled)).to(DTYPE, bitcast=True)
    return result


@triton.jit
def e5m2_bits(x: tl.tensor) -> Any:
    return _nearest(x, 2, 15)


@triton.jit
def e4m3_bits(x: tl.tensor) -> Any:
    return _nearest(x, 3, 7)


@triton.jit
def _nearest(x: tl.tensor, MANTISSA: tl.constexpr, BIAS: tl.constexpr) -> Any:
    """The nearest float8, as uint8, to a float32 that is NaN or within its range."""
    DROPPED: tl.constexpr = 23 - MANTISSA
    sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
    magnitude = tl.abs(x)
    bits = magnitude.to(tl.int32, bitcast=True)
    is_odd = (bits >> DROPPED) & 1
    normal = ((bits - ((127 - BIAS) << 23)) + (2 ** (DROPPED - 1) - 1) + is_odd) >> DROPPED
    # Next to this power of two, float32's step is a subnormal float8's, so the addition rounds.
    subnormal = (magnitude + 2.0 ** (DROPPED + 1 - BIAS)).to(tl.int32, bitcast=True) & 0xF
    rounded = tl.where(magnitude < 2.0 ** (1 - BIAS), subnormal, normal)
    return (sign | tl.where(magnitude == magnitude, rounded, 0x7F)).to(tl.uint8)
