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
    at_gates, at_ups = _places(channels, TRAITS)
    given_gates = load_tile(x, row, at_gates, exists)
    given_ups = load_tile(x, row, at_ups, exists)
    gates, ups = _adjusted(given_gates, given_ups, TRAITS)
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
    at_gates, at_ups = _places(channels, TRAITS)
    given_gates = load_tile(x, row, at_gates, exists)
    given_ups = load_tile(x, row, at_ups, exists)
    gates, ups = _adjusted(given_gates, given_ups, TRAITS)
    gradient = load_tile(grad_output, row, channels, exists)
    share = _share(gates, TRAITS)
    near = tl.clamp(gates, -SATURATED, SATURATED)
    if TRAITS.activation == "gelu":
        slope = tl.exp(-0.5 * near * near) * INVERSE_SQRT_2_PI
    elif TRAITS.activation == "gelu_tanh":
        slope = share * (1 - share) * (LINEAR + 3 * CUBIC * near * near)
    else:
        slope = share * (1 - share) * TRAITS.alpha
    grad_gates = gradient * ups * (share + near * slope)
    grad_ups = gradient * (gates * share)
    if TRAITS.limit is not None:
        grad_gates = tl.where(given_gates > TRAITS.limit, 0, grad_gates)
        grad_ups = tl.where(tl.abs(given_ups) > TRAITS.limit, 0, grad_ups)
    tl.store(tile_at(grad_x, row, at_gates), grad_gates, exists)
    tl.store(tile_at(grad_x, row, at_ups), grad_ups, exists)


@triton.jit
def _places(channels: tl.tensor, TRAITS: tl.constexpr) -> Any:
    """Those of the gate and of the up projection, in a row of `x`."""
    at_gates = channels * (2 if TRAITS.interleaved else 1)
    return at_gates, at_gates + (1 if TRAITS.interleaved else TRAITS.size)


@triton.jit
def _adjusted(gates: tl.tensor, ups: tl.tensor, TRAITS: tl.constexpr) -> Any:
    if TRAITS.limit is not None:
        gates = tl.where(gates > TRAITS.limit, TRAITS.limit, gates)
        ups = tl.where(ups > TRAITS.limit, TRAITS.limit, tl.where(ups < -TRAITS.limit, -TRAITS.limit, ups))
    if TRAITS.up_offset != 0:
        ups += TRAITS.up_offset
    return gates, ups


@triton.jit
def _share(gates: tl.tensor, TRAITS: tl.constexpr) -> Any:
    """The activation over the gate: from 0 to 1."""
    if TRAITS.activation == "gelu":
        share = 0.5 + 0.5 * tl.erf(gates * INVERSE_SQRT_2)
    elif TRAITS.activation == "gelu_tanh":
        share = tl.sigmoid(gates * (LINEAR + CUBIC * gates * gates))
    else:
        share = tl.sigmoid(gates * TRAITS.alpha)
    return share
