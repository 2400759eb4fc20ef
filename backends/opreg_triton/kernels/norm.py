"""RMSNorm, with or without the residual's addition, and its backward pass. A program owns whole rows."""

from typing import Any

import triton
import triton.language as tl

from opreg_triton.kernels.common import await_inputs, element
from opreg_triton.kernels.rows import COUNTS, index_rows, inside, load_tile, tile_at


@triton.jit(do_not_specialize=COUNTS)
def norm(
    x: tl.tuple,
    residual: tl.tuple,
    weight: tl.tuple,
    gate: tl.tuple,
    out: tl.tuple,
    summed: tl.tuple,
    eps: tl.tensor,
    weight_offset: tl.tensor,
    count: tl.tensor,
    middles: tl.tensor,
    inners: tl.tensor,
    TRAITS: tl.constexpr,
) -> None:
    """`residual` and `summed` are both None, or neither is."""
    row = index_rows(tl.program_id(0), count, middles, inners, TRAITS)
    channels = tl.arange(0, TRAITS.channels)
    await_inputs(TRAITS.sm)
    values = _add(x, residual, summed, row, channels, TRAITS)
    squares = values * values
    for start in range(TRAITS.channels, TRAITS.size, TRAITS.channels):
        more = _add(x, residual, summed, row, start + channels, TRAITS)
        squares += more * more
    factor = tl.rsqrt(_sum_in_pairs(squares) / TRAITS.size + eps)

    _scale(values * factor, weight, weight_offset, gate, out, row, channels, TRAITS)
    if TRAITS.size > TRAITS.channels:
        tl.debug_barrier()  # another thread may have stored the sums that this one loads
        for start in range(TRAITS.channels, TRAITS.size, TRAITS.channels):
            exists = inside(row, start + channels, TRAITS.size)
            again = load_tile(x if summed is None else summed, row, start + channels, exists)
            _scale(again * factor, weight, weight_offset, gate, out, row, start + channels, TRAITS)


@triton.jit
def _add(
    x: tl.tuple, residual: tl.tuple, summed: tl.tuple, row: tl.tuple, channels: tl.tensor, TRAITS: tl.constexpr
) -> Any:
    """A tile of what is normalised: of `x`, or of the rounded sums, which it also stores in any `summed`."""
    exists = inside(row, channels, TRAITS.size)
    values = load_tile(x, row, channels, exists)
    if residual is not None:
        sums = (values + load_tile(residual, row, channels, exists)).to(residual.data.dtype.element_ty)
        if summed is not None:
            tl.store(tile_at(summed, row, channels), sums, exists)
        values = sums.to(tl.float32)
    return values


@triton.jit
def _sum_in_pairs(tile: tl.tensor) -> Any:
    """The sum of each row, as [rows, 1]. `tl.sum` would add in an order that depends on the tensors' alignment."""
    for _ in tl.static_range(_log2(tile.shape[1])):
        tile = tl.sum(tl.reshape(tile, (tile.shape[0], tile.shape[1] // 2, 2)), 2)
    return tile


@triton.constexpr_function
def _log2(power_of_two: int) -> int:
    return int(power_of_two).bit_length() - 1


@triton.jit
def _weights(weight: tl.tuple, weight_offset: tl.tensor, channels: tl.tensor, TRAITS: tl.constexpr) -> Any:
    return (element(weight, channels, channels < TRAITS.size).to(tl.float32) + weight_offset)[None, :]


@triton.jit
def _scale(
    unit: tl.tensor,
    weight: tl.tuple,
    weight_offset: tl.tensor,
    gate: tl.tuple,
    out: tl.tuple,
    row: tl.tuple,
    channels: tl.tensor,
    TRAITS: tl.constexpr,
) -> None:
    exists = inside(row, channels, TRAITS.size)
    normed = unit
    if len(weight) > 0:
        normed *= _weights(weight, weight_offset, channels, TRAITS)
    if gate is not None:
        gates = load_tile(gate, row, channels, exists)
        normed *= gates * tl.sigmoid(gates) if TRAITS.activation == "silu" else tl.sigmoid(gates)
    tl.store(tile_at(out, row, channels), normed, exists)


@triton.jit(do_not_specialize=COUNTS)
def norm_backward(
    x: tl.tuple,
    residual: tl.tuple,
    weight: tl.tuple,
    grad_output: tl.tuple,
    grad_summed: tl.tuple,
    grad_x: tl.tuple,
    partial_sums: tl.tensor,
    eps: tl.tensor,
    weight_offset: tl.tensor,
    count: tl.tensor,
    middles: tl.tensor,
    inners: tl.tensor,
    TRAITS: tl.constexpr,
) -> None:
    """Programs take turns at the tiles. Each leaves its part of the weights' gradient in a row of `partial_sums`."""
    channels = tl.arange(0, TRAITS.channels)
    await_inputs(TRAITS.sm)
    grad_weight = tl.full((TRAITS.rows, TRAITS.channels), 0, tl.float32)
    for tile in range(tl.program_id(0), tl.cdiv(count, TRAITS.rows), tl.num_programs(0)):
        row = index_rows(tile, count, middles, inners, TRAITS)
        exists = inside(row, channels, TRAITS.size)
        values = _add(x, residual, None, row, channels, TRAITS)
        gradient = load_tile(grad_output, row, channels, exists)
        if grad_summed is not None:
            passed_on = load_tile(grad_summed, row, channels, exists)
        factor = tl.rsqrt(tl.sum(values * values, 1) / TRAITS.size + eps)[:, None]
        unit = tl.where(exists, values * factor, 0)  # with no eps, the factor of a row past the end is infinite
        grad_weight += gradient * unit
        grad_unit = gradient * _weights(weight, weight_offset, channels, TRAITS)
        result = factor * (grad_unit - unit * (tl.sum(grad_unit * unit, 1) / TRAITS.size)[:, None])
        if grad_summed is not None:
            result += passed_on
        tl.store(tile_at(grad_x, row, channels), result, exists)
    tl.store(partial_sums + tl.program_id(0) * TRAITS.size + channels, tl.sum(grad_weight, 0), channels < TRAITS.size)
