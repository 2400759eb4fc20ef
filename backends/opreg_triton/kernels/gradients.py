"""The arithmetic that the two kernels of attention's backward pass share.

As in FlashAttention, the weights are recomputed from the lse, a tile at a time:

    P = exp(S - lse)      dP = dO V^T          delta = rowsum(dO * O) - d_lse      dS = P * (dP - delta)
    dV = P^T dO           dQ = scale dS K      dK = scale dS^T Q

With a cap, dS is also multiplied by the derivative of tanh. A tile is [queries, keys] in `grad_query` and
[keys, queries] in `grad_key_value`, so that in both it stays in registers as the left operand of the next MMA.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from opreg_triton.kernels.softmax import biased, capped, dropped, weight


class Recomputed(NamedTuple):
    weights: tl.tensor
    gains: tl.tensor  # what turns dP - delta into dS: the weights, times the cap's derivative


class Sum(NamedTuple):
    """A gradient so far: float32 [rows, channels]."""

    accumulator: tl.tensor
    error: tl.tensor  # what rounding has dropped from it; tracked for float32 inputs only


class HeadSum(NamedTuple):
    """The gradient of `loads.Channels`."""

    first: Sum
    more: Sum


@triton.jit
def recompute(
    own: tl.tuple,
    other: tl.tuple,
    log_sums: tl.tensor,
    scoring: tl.tuple,
    alibi: tl.tuple,
    first_column: tl.tensor,
    TRAITS: tl.constexpr,
) -> Any:
    """The unmasked weights between two tiles of Channels. ALiBi's distance is symmetric, so either may be the keys."""
    products = tl.dot(own.first, tl.trans(other.first), input_precision="ieee")
    if TRAITS.more_channels > 0:
        products = tl.dot(own.more, tl.trans(other.more), products, input_precision="ieee")
    tanh = capped(products, scoring, TRAITS.sm > 0 and not own.first.dtype.is_fp32())
    scores = tanh * scoring.factor if alibi is None else biased(tanh, scoring, alibi, first_column)
    weights = weight(scores, log_sums)
    return Recomputed(weights, weights if scoring.tanh_factor is None else weights * (1 - tanh * tanh).to(tl.float32))


@triton.jit
def empty_sum(ROWS: tl.constexpr, CHANNELS: tl.constexpr) -> Any:
    zeros = tl.zeros([ROWS, CHANNELS], tl.float32)
    return Sum(zeros, zeros)


@triton.jit
def empty_head_sum(ROWS: tl.constexpr, TRAITS: tl.constexpr) -> Any:
    return HeadSum(empty_sum(ROWS, TRAITS.channels), empty_sum(ROWS, max(TRAITS.more_channels, 1)))


@triton.jit
def add_product(total: tl.tuple, left: tl.tensor, right: tl.tensor) -> Any:
    """The Sum plus `left @ right`. The float32 `left` is rounded to the dtype of `right`."""
    if right.dtype.is_fp32():  # Kahan's summation, as in the forward pass
        added = tl.dot(left, right, total.error, input_precision="ieee")
        accumulator = total.accumulator + added
        total = Sum(accumulator, dropped(total.accumulator, added, accumulator))
    else:
        total = Sum(tl.dot(left.to(right.dtype), right, total.accumulator), total.error)
    return total


@triton.jit
def add_head_product(total: tl.tuple, left: tl.tensor, right: tl.tuple, TRAITS: tl.constexpr) -> Any:
    """As `add_product`, for a HeadSum and Channels."""
    first = add_product(total.first, left, right.first)
    more = total.more
    if TRAITS.more_channels > 0:
        more = add_product(more, left, right.more)
    return HeadSum(first, more)


@triton.jit
def store_sum(
    gradient: tl.tensor,
    index: tl.tensor,
    exists: tl.tensor,
    total: tl.tuple,
    factor: tl.tensor,
    FIRST: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    """Write `factor` times a Sum to the rows `index` of a contiguous [rows, SIZE], from channel FIRST on."""
    channels = FIRST + tl.arange(0, total.accumulator.shape[1])
    is_inside = exists[:, None] & (channels < SIZE)[None, :]
    tl.store(gradient + index[:, None] * SIZE + channels[None, :], total.accumulator * factor, is_inside)


@triton.jit
def store_head_sum(
    gradient: tl.tensor, index: tl.tensor, exists: tl.tensor, total: tl.tuple, factor: tl.tensor, TRAITS: tl.constexpr
) -> None:
    store_sum(gradient, index, exists, total.first, factor, 0, TRAITS.head_size)
    if TRAITS.more_channels > 0:
        store_sum(gradient, index, exists, total.more, factor, TRAITS.channels, TRAITS.head_size)
