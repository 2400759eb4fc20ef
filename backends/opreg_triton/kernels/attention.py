"""Attention with an online softmax, dense or paged, for prefill and decode alike.

A program owns a tile of rows of one KV head, so that head's query heads share every read; and all of the
tile's keys or, with SPLIT, a part of them, which `merge_parts` then joins. Scores are kept in base 2.
A head's lanes are two powers of two, LANES and MORE_LANES, so that 576 is not padded to 1024.
"""

from typing import Any

import triton
import triton.language as tl

from opreg_triton.kernels.common import INFINITY, LOG2_E, await_inputs, element, head_at, lanes_at, scale_of
from opreg_triton.kernels.schedule import describe, locate

LOWEST = tl.constexpr(-3e38)  # the peak of a row that has seen no key


@triton.jit(do_not_specialize=["sequences", "queries", "keys", "blocks", "table_stride", "spare_slots", "window"])
def attention(
    query: tl.tuple,
    key: tl.tuple,
    value: tl.tuple,
    out: tl.tuple,
    lse: tl.tensor,
    batch: tl.tuple,
    sequences: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    blocks: tl.tensor,
    table_stride: tl.tensor,
    scale: tl.tensor,
    soft_cap: tl.tensor,
    window: tl.tensor,
    sinks: tl.tuple,
    k_scale: tl.tuple,
    v_scale: tl.tuple,
    parts_out: tl.tuple,
    spare_slots: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    LANES: tl.constexpr,
    MORE_LANES: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    VALUE_LANES: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    CAUSAL: tl.constexpr,
    NEGATED: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    SM: tl.constexpr,
) -> None:
    """`queries` and `keys` count each sequence's, or with bounds or lengths, how many there is room for."""
    SPLIT: tl.constexpr = parts_out is not None
    slots = tl.num_programs(0) // KV_HEADS
    if SPLIT:  # a key's heads are neighbours in memory
        slot, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    else:  # a head's tiles share its keys in L2
        slot, kv_head = tl.program_id(0) % slots, tl.program_id(0) // slots
    await_inputs(SM)
    sizes = (sequences, queries, keys)
    sequence, tile, part, parts, is_sound = locate(batch, sizes, slot, spare_slots, window, GROUP, ROWS, SPLIT)
    q_start, q_len, k_start, k_len, _, fits = describe(batch, sizes, sequence)
    q_start, q_len = tl.where(is_sound, q_start, 0), tl.where(is_sound, q_len, queries)
    if (tile < 0) | (tile * ROWS >= q_len * GROUP):
        return

    row = tile * ROWS + tl.arange(0, ROWS)
    token, head, exists = row // GROUP, kv_head * GROUP + row % GROUP, row < q_len * GROUP
    outer = sequence if len(batch.q_bounds) == 0 else 0
    rows = head_at(query, outer, q_start + token, head)
    q = _load_lanes(rows, query, exists, 0, LANES, HEAD_SIZE)
    more_q = _load_lanes(rows, query, exists, LANES, MORE_LANES, HEAD_SIZE) if MORE_LANES else q

    # The tile's rows see keys `start` to `stop`; all of them see `common_start` to `common_stop`.
    lead = k_len - q_len
    first, last = lead + tile * ROWS // GROUP, lead + tl.minimum((tile * ROWS + ROWS - 1) // GROUP, q_len - 1)
    start, stop, common_start, common_stop = k_len * 0, k_len, k_len * 0, k_len
    if CAUSAL:
        start, stop = tl.maximum(first - window + 1, 0), tl.maximum(last + 1, 0)
        common_start, common_stop = tl.maximum(last - window + 1, 0), first + 1
    lowest = start
    if KEYS % BLOCK_SIZE == 0:  # steps take whole blocks, so a key's row in its block is the same in each
        start = start // BLOCK_SIZE * BLOCK_SIZE
    if SPLIT:
        share = tl.cdiv(tl.cdiv(stop - start, parts), KEYS) * KEYS
        start = tl.minimum(start + part * share, stop)
        stop = tl.minimum(start + share, stop)
    is_spoilt = ~(is_sound & fits)
    table = batch.table
    if len(table) > 0:
        table = (table[0] + sequence.to(tl.int64) * table_stride, table[1])
        # A bad block spoils its whole sequence, so the outer parts also look beyond their tile's keys.
        low = tl.where(part == 0, tl.maximum(lead - window + 1, 0), start)
        high = tl.where(is_spoilt, 0, tl.where(part == parts - 1, k_len, stop))
        is_spoilt |= _has_bad_block(table, low // BLOCK_SIZE, tl.cdiv(high, BLOCK_SIZE), blocks)
    stop = tl.where(is_spoilt, start, stop)

    if NEGATED:
        q, more_q = -q, -more_q
    # The first factor is positive, so that it can be applied after the maximum, in one step with the subtraction.
    scale = scale * scale_of(k_scale, kv_head, kv_head >= 0)
    scoring = (tl.maximum(scale * LOG2_E, 1e-30),) if soft_cap is None else (soft_cap * LOG2_E, scale / soft_cap)
    home = (sequence if len(batch.k_bounds) == 0 else 0, k_start, table, kv_head)
    row_start = tl.maximum(lead + token - window + 1, 0) if CAUSAL else token * 0
    row_stop = tl.minimum(lead + token + 1, stop) if CAUSAL else token * 0 + stop
    sight = (row_start, tl.maximum(row_stop - row_start, 0), lowest, stop)  # each row's first and count; the tile's
    state = (
        tl.zeros([ROWS, VALUE_LANES], tl.float32),
        tl.full([ROWS], LOWEST, tl.float32),
        tl.zeros([ROWS], tl.float32),
    )
    SHAPE: tl.constexpr = (HEAD_SIZE, MORE_LANES, VALUE_SIZE, BLOCK_SIZE, KEYS)
    steps, plain_from, plain_steps = tl.cdiv(stop - start, KEYS), 0, 0
    if ROWS > 16:  # a decode waits for memory, and gains nothing from a second loop without masks
        plain_from = tl.minimum(tl.cdiv(tl.maximum(common_start - start, 0), KEYS), steps)
        plain_steps = tl.maximum((tl.minimum(common_stop, stop) - start) // KEYS - plain_from, 0)
        for step in range(plain_from, plain_from + plain_steps):
            state = _step(state, q, more_q, key, value, home, start + step * KEYS, scoring, (), SHAPE, SM)
    for step in tl.range(steps - plain_steps, num_stages=1 if ROWS > 16 else None):  # too few to fill a pipeline
        at = start + tl.where(step < plain_from, step, step + plain_steps) * KEYS
        state = _step(state, q, more_q, key, value, home, at, scoring, sight, SHAPE, SM)

    total, peak, mass = state
    if len(sinks) > 0:
        sink = element(sinks, head, exists).to(tl.float32) * LOG2_E
        sink = tl.where((part == 0) & (sequence < sequences), sink, -INFINITY)
        kept = tl.exp2(peak - tl.maximum(peak, sink))
        peak = tl.maximum(peak, sink)
        total, mass = total * kept[:, None], mass * kept + tl.exp2(sink - peak)
    mass = tl.where(is_spoilt, float("nan"), mass)
    result = total * (scale_of(v_scale, kv_head, kv_head >= 0) / tl.where(mass == 0, 1.0, mass))[:, None]
    log_mass = tl.where(mass == 0, -INFINITY, peak + tl.log2(tl.where(mass == 0, 1.0, mass)))

    lanes = tl.arange(0, VALUE_LANES)
    mask = exists[:, None] & (lanes < VALUE_SIZE)[None, :]
    index = (tl.cast(outer, tl.int64) * queries + q_start + token) * (KV_HEADS * GROUP) + head
    if SPLIT:
        own = tl.program_id(0).to(tl.int64) * parts_out.rows + tl.arange(0, ROWS)
        tl.store(parts_out.out + own[:, None] * VALUE_SIZE + lanes[None, :], result, mask)
        tl.store(parts_out.log_mass + own, log_mass, exists)
        tl.store(parts_out.directory + 2 * index, own, exists & (part == 0))
        tl.store(parts_out.directory + 2 * index + 1, parts, exists & (part == 0))
    else:
        tl.store(lanes_at(head_at(out, outer, q_start + token, head), out, lanes), result, mask)
        if lse is not None:
            tl.store(lse + index, log_mass / LOG2_E, exists)


@triton.jit
def _step(
    state: tl.tuple,
    q: tl.tensor,
    more_q: tl.tensor,
    key: tl.tuple,
    value: tl.tuple,
    home: tl.tuple,
    start: tl.tensor,
    scoring: tl.tuple,
    sight: tl.tuple,
    SHAPE: tl.constexpr,
    SM: tl.constexpr,
) -> Any:
    """Take in KEYS keys from `start`. Without `sight`, every row sees all of them."""
    total, peak, mass = state
    outer, k_start, table, kv_head = home
    at = start + tl.arange(0, SHAPE[4])
    exists = tl.full([SHAPE[4]], 1, tl.int1) if len(sight) == 0 else (at >= sight[2]) & (at < sight[3])
    inner = k_start + at
    if len(table) > 0:
        entry, inner = at // SHAPE[3], at % SHAPE[3]
        if SHAPE[4] % SHAPE[3] == 0:
            entry, inner = (start // SHAPE[3] + tl.arange(0, SHAPE[4]) // SHAPE[3], tl.arange(0, SHAPE[4]) % SHAPE[3])
        outer = tl.load(table[0] + entry * table[1], exists, other=0)
    rows = head_at(key, outer, inner, kv_head)
    k = _load_lanes(rows, key, exists, 0, q.shape[1], SHAPE[0])
    scores = tl.dot(q, tl.trans(_widened(k, q.dtype)), input_precision="ieee")
    if SHAPE[1] > 0:
        more_k = _load_lanes(rows, key, exists, q.shape[1], SHAPE[1], SHAPE[0])
        scores = tl.dot(more_q, tl.trans(_widened(more_k, q.dtype)), scores, input_precision="ieee")
    if len(scoring) > 1:
        scores = _tanh(scores * scoring[1], SM > 0 and q.dtype != tl.float32)
    if len(sight) > 0:
        into_sight = ((start - sight[0])[:, None] + tl.arange(0, SHAPE[4])[None, :]).to(tl.uint32)
        scores = tl.where(into_sight < sight[1].to(tl.uint32)[:, None], scores, -INFINITY)

    new_peak = tl.maximum(peak, tl.max(scores, 1) * scoring[0])
    weights, kept = tl.exp2(scores * scoring[0] - new_peak[:, None]), tl.exp2(peak - new_peak)
    v = _load_lanes(head_at(value, outer, inner, kv_head), value, exists, 0, total.shape[1], SHAPE[2])
    total = tl.dot(weights.to(q.dtype), _widened(v, q.dtype), total * kept[:, None], input_precision="ieee")
    return total, new_peak, mass * kept + tl.sum(weights, 1)


@triton.jit
def _load_lanes(
    rows: tl.tensor, heads: tl.tuple, exists: tl.tensor, FIRST: tl.constexpr, COUNT: tl.constexpr, SIZE: tl.constexpr
) -> Any:
    lanes = FIRST + tl.arange(0, COUNT)
    mask = exists[:, None] if FIRST + COUNT <= SIZE else exists[:, None] & (lanes < SIZE)[None, :]
    return tl.load(lanes_at(rows, heads, lanes), mask, other=0.0)


@triton.jit
def _widened(stored: tl.tensor, dtype: tl.constexpr) -> Any:
    return (stored.to(tl.float16) if stored.dtype.is_fp8() else stored).to(dtype)


@triton.jit
def _tanh(x: tl.tensor, IN_HARDWARE: tl.constexpr) -> Any:
    if IN_HARDWARE:
        result = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    else:  # the quotient cancels near 0, where a large cap puts all scores
        decay, small = tl.exp2(-2 * LOG2_E * tl.abs(x)), tl.clamp(x, -1.0, 1.0)
        series = small + small * small * small * (small * small * (2 / 15) - 1 / 3)
        result = tl.where(tl.abs(x) < 0.1, series, tl.where(x < 0, decay - 1, 1 - decay) / (1 + decay))
    return result


@triton.jit
def _has_bad_block(table: tl.tuple, low: tl.tensor, high: tl.tensor, blocks: tl.tensor) -> Any:
    bad = tl.zeros([512], tl.int32)
    for start in range(low, high, 512):
        at = start + tl.arange(0, 512)
        block = tl.load(table[0] + at * table[1], at < high, other=0)
        bad |= ((block < 0) | (block >= blocks)).to(tl.int32)
    return tl.max(bad) > 0
