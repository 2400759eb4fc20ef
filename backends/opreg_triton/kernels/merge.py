"""Joining results of attention over disjoint keys. A part without keys may hold anything."""

import triton
import triton.language as tl

from opreg_triton.kernels.common import INFINITY, LOG2_E, await_inputs, head_at, lanes_at


@triton.jit(do_not_specialize=["queries"])
def merge_parts(
    parts: tl.tuple,
    out: tl.tuple,
    lse: tl.tensor,
    queries: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    AT_ONCE: tl.constexpr,
    SM: tl.constexpr,
) -> None:
    """A program owns one head of one token, and finds its parts in the directory that `attention` wrote."""
    index = tl.program_id(0).to(tl.int64)
    lanes = tl.arange(0, triton.next_power_of_2(SIZE))
    await_inputs(SM)
    first, count = tl.load(parts.directory + 2 * index), tl.load(parts.directory + 2 * index + 1)
    total, peak, mass = (tl.zeros(lanes.shape, tl.float32), tl.full([], -3e38, tl.float32), tl.zeros([], tl.float32))
    for start in range(0, count, AT_ONCE):
        part = start + tl.arange(0, AT_ONCE)
        rows = first + part.to(tl.int64) * (KV_HEADS * parts.rows)
        log_mass = tl.load(parts.log_mass + rows, part < count, other=-INFINITY)
        mask = (part < count)[:, None] & (lanes < SIZE)[None, :]
        values = tl.load(parts.out + rows[:, None] * SIZE + lanes[None, :], mask, other=0)
        new_peak = tl.maximum(peak, tl.max(log_mass))
        weights, kept = tl.exp2(log_mass - new_peak), tl.exp2(peak - new_peak)
        total = total * kept + tl.sum(values * weights[:, None], 0)
        peak, mass = new_peak, mass * kept + tl.sum(weights)
    divisor, token = tl.where(mass == 0, 1.0, mass), index // HEADS
    to = head_at(out, token // queries, token % queries, index % HEADS)
    tl.store(to + lanes.to(tl.int64) * out.lane_stride, total / divisor, lanes < SIZE)
    if lse is not None:
        tl.store(lse + index, tl.where(mass == 0, -INFINITY, (peak + tl.log2(divisor)) / LOG2_E))


@triton.jit(do_not_specialize=["rows"])
def merge_two(
    out_a: tl.tuple,
    lse_a: tl.tuple,
    out_b: tl.tuple,
    lse_b: tl.tuple,
    out: tl.tensor,
    lse: tl.tensor,
    rows: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    SM: tl.constexpr,
) -> None:
    """A program owns ROWS (token, head) pairs."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    token, head, lanes = row // HEADS, row % HEADS, tl.arange(0, triton.next_power_of_2(SIZE))
    mask = (row < rows)[:, None] & (lanes < SIZE)[None, :]
    await_inputs(SM)
    a = tl.load(lanes_at(head_at(out_a, 0, token, head), out_a, lanes), mask).to(tl.float32)
    b = tl.load(lanes_at(head_at(out_b, 0, token, head), out_b, lanes), mask).to(tl.float32)
    log_a = tl.load(head_at(lse_a, 0, token, head), row < rows, other=0)
    log_b = tl.load(head_at(lse_b, 0, token, head), row < rows, other=0)
    peak = tl.maximum(tl.maximum(log_a, log_b), -3e38)
    weight_a, weight_b = tl.exp(log_a - peak), tl.exp(log_b - peak)
    mass = weight_a + weight_b
    divisor = tl.where(mass == 0, 1.0, mass)
    a = tl.where((log_a == -INFINITY)[:, None], 0, a) * (weight_a / divisor)[:, None]
    b = tl.where((log_b == -INFINITY)[:, None], 0, b) * (weight_b / divisor)[:, None]
    tl.store(out + row[:, None] * SIZE + lanes[None, :], a + b, mask)
    tl.store(lse + row, tl.where(mass == 0, -INFINITY, peak + tl.log(divisor)), row < rows)
