"""The online softmax. Scores and log sums are kept in base 2.

Scores are float32 or, under options too extreme for that, float64. A log sum is float64 then too, and also with a
sink, which may be as large as float32 allows and so overflow in base 2.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from opreg_triton.kernels.common import INFINITY, LOG2_E

# The row max of a row that has seen no key. It is finite, so that subtracting it from -inf gives no NaN.
LOWEST_FLOAT32 = tl.constexpr(-3e38)
LOWEST_FLOAT64 = tl.constexpr(-1e300)


class Scoring(NamedTuple):
    """A score is `factor * (q . k)` or, with a cap, `factor * tanh(tanh_factor * (q . k))`."""

    factor: tl.tensor  # positive, so that it can be applied after the maximum, in one step with the subtraction
    tanh_factor: tl.tensor | None


class Alibi(NamedTuple):
    """For each row."""

    slope: tl.tensor
    position: tl.tensor


class Softmax(NamedTuple):
    accumulator: tl.tensor  # [rows, channels]: the values, weighted
    row_max: tl.tensor
    row_sum: tl.tensor
    accumulator_error: tl.tensor  # what rounding has dropped from the two sums; tracked for float32 inputs only
    row_sum_error: tl.tensor


class Weights(NamedTuple):
    of_keys: tl.tensor  # [rows, keys]
    of_earlier: tl.tensor  # [rows]: what the sums so far are multiplied by
    row_max: tl.tensor


class Result(NamedTuple):
    out: tl.tensor
    log_sum: tl.tensor


@triton.jit
def uncapped_factor(scale: tl.tensor) -> Any:
    LEAST: tl.constexpr = 1e-200 if scale.dtype.is_fp64() else 1e-30  # a masked score times 0 would be NaN
    return tl.maximum(scale * LOG2_E, LEAST)


@triton.jit
def capped(products: tl.tensor, scoring: tl.tuple, MAY_APPROXIMATE: tl.constexpr) -> Any:
    """The scores, but for `scoring.factor`."""
    scores = products.to(scoring.factor.dtype)
    if scoring.tanh_factor is not None:
        scores = _tanh(scores * scoring.tanh_factor, MAY_APPROXIMATE)
    return scores


@triton.jit
def biased(scores: tl.tensor, scoring: tl.tuple, alibi: tl.tuple, first_key: tl.tensor) -> Any:
    """`capped` scores with their factor, less ALiBi's penalty."""
    return biased_at(scores, scoring, alibi, first_key, tl.arange(0, scores.shape[1])[None, :])


@triton.jit
def biased_at(scores: tl.tensor, scoring: tl.tuple, alibi: tl.tuple, first_key: tl.tensor, positions: tl.tensor) -> Any:
    """The same for keys at these `positions`, which count from `first_key`."""
    distance = tl.abs((alibi.position - first_key)[:, None] - positions)
    return scores * scoring.factor - (alibi.slope.to(scores.dtype) * LOG2_E)[:, None] * distance.to(scores.dtype)


@triton.jit
def lowest(SHAPE: tl.constexpr, DTYPE: tl.constexpr) -> Any:
    return tl.full(SHAPE, LOWEST_FLOAT64 if DTYPE.is_fp64() else LOWEST_FLOAT32, DTYPE)


@triton.jit
def weight(score: tl.tensor, row_max: tl.tensor) -> Any:
    return tl.exp2((score - row_max).to(tl.float32))


@triton.jit
def begin(ROWS: tl.constexpr, CHANNELS: tl.constexpr, DTYPE: tl.constexpr) -> Any:
    accumulator = tl.zeros([ROWS, CHANNELS], tl.float32)
    row_sum = tl.zeros([ROWS], tl.float32)
    return Softmax(accumulator, lowest(row_sum.shape, DTYPE), row_sum, accumulator, row_sum)


@triton.jit
def weigh(state: tl.tuple, scores: tl.tensor, factor: tl.tensor) -> Any:
    row_max = tl.maximum(state.row_max, tl.max(scores, 1) * factor)
    return Weights(weight(scores * factor, row_max[:, None]), weight(state.row_max, row_max), row_max)


@triton.jit
def accumulate(state: tl.tuple, weights: tl.tuple, v: tl.tensor) -> Any:
    kept = weights.of_earlier
    accumulator_error = state.accumulator_error
    row_sum_error = state.row_sum_error
    if v.dtype.is_fp32():  # Kahan's summation: added one by one, 131072 equal values miss float32's bound
        earlier = state.accumulator * kept[:, None]
        added = tl.dot(weights.of_keys, v, accumulator_error * kept[:, None], input_precision="ieee")
        accumulator = earlier + added
        accumulator_error = dropped(earlier, added, accumulator)
        earlier_sum = state.row_sum * kept
        added_sum = tl.sum(weights.of_keys, 1) + row_sum_error * kept
        row_sum = earlier_sum + added_sum
        row_sum_error = dropped(earlier_sum, added_sum, row_sum)
    else:
        accumulator = tl.dot(weights.of_keys.to(v.dtype), v, state.accumulator * kept[:, None])
        row_sum = state.row_sum * kept + tl.sum(weights.of_keys, 1)
    return Softmax(accumulator, weights.row_max, row_sum, accumulator_error, row_sum_error)


@triton.jit
def where_rows(chosen: tl.tensor, state: tl.tuple, other: tl.tuple) -> Any:
    return Softmax(
        tl.where(chosen[:, None], state.accumulator, other.accumulator),
        tl.where(chosen, state.row_max, other.row_max),
        tl.where(chosen, state.row_sum, other.row_sum),
        tl.where(chosen[:, None], state.accumulator_error, other.accumulator_error),
        tl.where(chosen, state.row_sum_error, other.row_sum_error),
    )


@triton.jit
def with_sink(state: tl.tuple, sink: tl.tensor) -> Any:
    """One more score for each row, in base e, which has no value."""
    sink = sink.to(tl.float64) * LOG2_E
    sink = tl.where(sink == INFINITY, -LOWEST_FLOAT64, sink)
    earlier_max = tl.where(state.row_sum == 0, LOWEST_FLOAT64, state.row_max.to(tl.float64))
    row_max = tl.maximum(earlier_max, sink)
    kept = weight(earlier_max, row_max)
    row_sum = state.row_sum * kept + weight(sink, row_max)
    return Softmax(state.accumulator * kept[:, None], row_max, row_sum, state.accumulator_error, state.row_sum_error)


@triton.jit
def finish(state: tl.tuple, v_scale: tl.tensor, is_invalid: tl.tensor) -> Any:
    row_sum = tl.where(is_invalid, float("nan"), state.row_sum)
    divisor = tl.where(row_sum == 0, 1.0, row_sum)
    out = state.accumulator * (v_scale / divisor)[:, None]
    return Result(out, tl.where(row_sum == 0, -INFINITY, state.row_max + tl.log2(divisor)))


@triton.jit
def dropped(earlier: tl.tensor, added: tl.tensor, rounded: tl.tensor) -> Any:
    """What `rounded` lacks of `earlier + added`. An infinite sum lacks nothing."""
    return tl.where(tl.abs(rounded) < INFINITY, added - (rounded - earlier), 0.0)


@triton.jit
def _tanh(x: tl.tensor, MAY_APPROXIMATE: tl.constexpr) -> Any:
    if MAY_APPROXIMATE and x.dtype.is_fp32():
        result = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    else:  # the quotient cancels near 0, so a series serves for as long as it is exact in the dtype
        is_small = tl.abs(x) < (0.004 if x.dtype.is_fp64() else 0.1)
        small = tl.where(is_small, x, 0.0)
        series = small + small * small * small * (small * small * (2 / 15) - 1 / 3)
        decay = tl.exp2(tl.abs(x) * (-2 * LOG2_E))
        result = tl.where(is_small, series, tl.where(x < 0, decay - 1, 1 - decay) / (1 + decay))
    return result
