"""The gate of an MLP and its backward pass. A program owns a tile of the result, and the same tile of both halves."""

import math
from typing import Any

import triton
import triton.language as tl

from opreg_reference import activation
from opreg_triton.kernels.common import await_inputs
from opreg_triton.kernels.rows import COUNTS, index_rows, inside, load_tile, split_tile, tile_at

LINEAR = tl.constexpr(activation.LINEAR)
CUBIC = tl.constexpr(activation.CUBIC)
INVERSE_SQRT_2 = tl.constexpr(1 / math.sqrt(2))
INVERSE_SQRT_2_PI = tl.constexpr(1 / math.sqrt(2 * math.pi))
SATURATED = tl.constexpr(1e4)  # beyond this gate every slope is 0, and would be NaN once its square overflows


@triton.jit(do_not_specialize=COUNTS)
def gate(
    x: tl.tuple, out: tl.tuple, count: tl.tensor, middles: tl.tensor, inners: tl.tensor, TRAITS: tl.constexpr
) -> None:
    tile, channels = split_tile(tl.program_id(0), TRAITS)
    row = index_rows(tile, count, middles, inners, TRAITS)
    exists = inside(row, channels, TRAITS.size)
    await_inputs(TRAITS.sm)
    gates = load_tile(x, row, channels, exists)
    ups = load_tile(x, row, TRAITS.size + channels, exists)
    tl.store(tile_at(out, row, channels), gates * _share(gates, TRAITS) * ups, exists)


@triton.jit(do_not_specialize=COUNTS)
def gate_backward(
    x: tl.tuple,
    grad_output: tl.tuple,
    grad_x: tl.tuple,
    count: tl.tensor,
    middles: tl.tensor,
    inners: tl.tensor,
    TRAITS: tl.constexpr,
) -> None:
    tile, channels = split_tile(tl.program_id(0), TRAITS)
    row = index_rows(tile, count, middles, inners, TRAITS)
    exists = inside(row, channels, TRAITS.size)
    await_inputs(TRAITS.sm)
    gates = load_tile(x, row, channels, exists)
    ups = load_tile(x, row, TRAITS.size + channels, exists)
    gradient = load_tile(grad_output, row, channels, exists)
    share = _share(gates, TRAITS)
    near = tl.clamp(gates, -SATURATED, SATURATED)
    if TRAITS.activation == "gelu":
        slope = tl.exp(-0.5 * near * near) * INVERSE_SQRT_2_PI
    elif TRAITS.activation == "gelu_tanh":
        slope = share * (1 - share) * (LINEAR + 3 * CUBIC * near * near)
    else:
        slope = share * (1 - share)
    tl.store(tile_at(grad_x, row, channels), gradient * ups * (share + near * slope), exists)
    tl.store(tile_at(grad_x, row, TRAITS.size + channels), gradient * (gates * share), exists)


@triton.jit
def _share(gates: tl.tensor, TRAITS: tl.constexpr) -> Any:
    """The activation over the gate: from 0 to 1."""
    if TRAITS.activation == "gelu":
        share = 0.5 + 0.5 * tl.erf(gates * INVERSE_SQRT_2)
    elif TRAITS.activation == "gelu_tanh":
        share = tl.sigmoid(gates * (LINEAR + CUBIC * gates * gates))
    else:
        share = tl.sigmoid(gates)
    return share
