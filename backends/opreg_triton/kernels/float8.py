"""Rounding to a float8 cache's type: to nearest, ties to even, saturating, and NaN stays NaN.

Triton 3.6's own cast does that only from sm_90 on. On sm_89 it truncates to float16 first, so a value just above a tie
becomes the tie. Before sm_89 it also rounds ties away from zero, and turns NaN into -0.
"""

from typing import Any

import triton
import triton.language as tl


@triton.jit
def quantised(values: tl.tensor, scale: tl.tensor, DTYPE: tl.constexpr, SM: tl.constexpr) -> Any:
    LIMIT: tl.constexpr = 57344.0 if DTYPE.is_fp8e5() else 448.0
    scaled = tl.clamp(tl.div_rn(values.to(tl.float32), scale), -LIMIT, LIMIT, tl.PropagateNan.ALL)
    if SM >= 90:
        result = scaled.to(DTYPE)
    elif DTYPE.is_fp8e5():
        result = e5m2_bits(scaled).to(DTYPE, bitcast=True)
    else:
        result = with_sticky_bit(scaled).to(DTYPE)
    return result


@triton.jit
def with_sticky_bit(x: tl.tensor) -> Any:
    """`x` with float16's last bit set if any below it is, so that truncating to float16 makes no new tie of e4m3."""
    bits = x.to(tl.int32, bitcast=True)
    return tl.where((bits & 0x1FFF) != 0, bits | 0x2000, bits).to(tl.float32, bitcast=True)


@triton.jit
def e5m2_bits(x: tl.tensor) -> Any:
    """The nearest e5m2, as uint8, to a float32 that is NaN or at most 57344 in magnitude."""
    sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
    magnitude = tl.abs(x)
    bits = magnitude.to(tl.int32, bitcast=True)
    # Drop 21 of the 23 bits of the mantissa, and lower the exponent's bias from 127 to 15.
    is_odd = (bits >> 21) & 1
    normal = ((bits - ((127 - 15) << 23)) + (2**20 - 1) + is_odd) >> 21
    # Next to 128, float32's step is 2**-16, as a subnormal e5m2's is, so the addition rounds.
    subnormal = (magnitude + 128.0).to(tl.int32, bitcast=True) & 0x7
    rounded = tl.where(magnitude < 2.0**-14, subnormal, normal)
    return (sign | tl.where(magnitude <= 57344.0, rounded, 0x7F)).to(tl.uint8)
