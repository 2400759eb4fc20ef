"""Joining results of attention over disjoint keys."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from opreg_triton.kernels.common import INFINITY, LOG2_E, await_inputs, channels_at, head_at
from opreg_triton.kernels.softmax import LOWEST_FLOAT32, lowest, weight


class Parts(NamedTuple):
    """Pointers into a `views.Workspace`. The last two alternate, with one pair for each head of each token."""

    outs: tl.tensor
    log_sums: tl.tensor  # in base 2, with room for float64
    first_rows: tl.tensor  # of `outs` and `log_sums`, where the head's first part is
    counts: tl.tensor  # of its parts


@triton.jit
def parts_in(workspace: tl.tuple, SIZE: tl.constexpr, LOG_SUM: tl.constexpr) -> Any:
    capacity = tl.cast(workspace.capacity, tl.int64)
    log_sums = (workspace.data + capacity * SIZE).to(tl.pointer_type(LOG_SUM))
    directory = (workspace.data + capacity * (SIZE + 2)).to(tl.pointer_type(tl.int64))
    return Parts(workspace.data, log_sums, directory, directory + 1)


@triton.jit(do_not_specialize=["queries"])
def merge_parts(out: tl.tuple, lse: tl.tensor, workspace: tl.tuple, queries: tl.tensor, TRAITS: tl.constexpr) -> None:
    """A program owns one head of one token, and joins the parts that `attention` left for it."""
    SIZE: tl.constexpr = TRAITS.size
    LOG_SUM: tl.constexpr = tl.float64 if TRAITS.has_float64_log_sums else tl.float32
    index = tl.program_id(0).to(tl.int64)
    channels = tl.arange(0, triton.next_power_of_2(SIZE))
    parts = parts_in(workspace, SIZE, LOG_SUM)
    await_inputs(TRAITS.sm)

    first_row = tl.load(parts.first_rows + 2 * index)
    count = tl.load(parts.counts + 2 * index)
    accumulator = tl.zeros(channels.shape, tl.float32)
    row_max = lowest(index.shape, LOG_SUM)
    row_sum = tl.zeros([], tl.float32)
    for start in range(0, count, TRAITS.at_once):
        part = start + tl.arange(0, TRAITS.at_once)
        rows = first_row + part.to(tl.int64) * (workspace.program_rows * TRAITS.kv_heads)
        log_sums = tl.load(parts.log_sums + rows, part < count, other=-INFINITY)
        is_inside = (part < count)[:, None] & (channels < SIZE)[None, :]
        outs = tl.load(parts.outs + rows[:, None] * SIZE + channels[None, :], is_inside, other=0)
        new_max = tl.maximum(row_max, tl.max(log_sums))
        weights = weight(log_sums, new_max)
        kept = weight(row_max, new_max)
        accumulator = accumulator * kept + tl.sum(outs * weights[:, None], 0)
        row_max = new_max
        row_sum = row_sum * kept + tl.sum(weights)

    divisor = tl.where(row_sum == 0, 1.0, row_sum)
    token = index // TRAITS.heads
    head = head_at(out, token // queries, token % queries, index % TRAITS.heads)
    tl.store(head + channels.to(tl.int64) * out.element_stride, accumulator / divisor, channels < SIZE)
    if lse is not None:
        tl.store(lse + index, tl.where(row_sum == 0, -INFINITY, (row_max + tl.log2(divisor)) / LOG2_E))


@triton.jit(do_not_specialize=["rows"])
def merge_two(
    out_a: tl.tuple,
    lse_a: tl.tuple,
    out_b: tl.tuple,
    lse_b: tl.tuple,
    out: tl.tensor,
    lse: tl.tensor,
    rows: tl.tensor,
    TRAITS: tl.constexpr,
) -> None:
    """A program owns a few (token, head) pairs. An empty part's `out` may hold anything."""
    SIZE: tl.constexpr = TRAITS.size
    row = tl.program_id(0).to(tl.int64) * TRAITS.program_rows + tl.arange(0, TRAITS.program_rows)
    token = row // TRAITS.heads
    head = row % TRAITS.heads
    channels = tl.arange(0, triton.next_power_of_2(SIZE))
    is_inside = (row < rows)[:, None] & (channels < SIZE)[None, :]
    await_inputs(TRAITS.sm)

    a = tl.load(channels_at(head_at(out_a, 0, token, head), out_a, channels), is_inside).to(tl.float32)
    b = tl.load(channels_at(head_at(out_b, 0, token, head), out_b, channels), is_inside).to(tl.float32)
    log_a = _load_lse(head_at(lse_a, 0, token, head), row < rows)
    log_b = _load_lse(head_at(lse_b, 0, token, head), row < rows)
    row_max = tl.maximum(log_a, log_b)
    row_max = tl.where(row_max == -INFINITY, LOWEST_FLOAT32, row_max)
    weight_a = tl.exp(log_a - row_max)
    weight_b = tl.exp(log_b - row_max)
    row_sum = weight_a + weight_b
    divisor = tl.where(row_sum == 0, 1.0, row_sum)
    a = tl.where((log_a == -INFINITY)[:, None], 0, a) * (weight_a / divisor)[:, None]
    b = tl.where((log_b == -INFINITY)[:, None], 0, b) * (weight_b / divisor)[:, None]
    tl.store(out + row[:, None] * SIZE + channels[None, :], a + b, is_inside)
    tl.store(lse + row, tl.where(row_sum == 0, -INFINITY, row_max + tl.log(divisor)), row < rows)


@triton.jit
def _load_lse(pointers: tl.tensor, exists: tl.tensor) -> Any:
    """FlashAttention-2 marks an empty part with +inf, and opreg with -inf."""
    lse = tl.load(pointers, exists, other=0)
    return tl.where(lse == INFINITY, -INFINITY, lse)
