"""The first kernel of attention's backward pass: dQ, and the terms of each row that the second one needs.

As in the forward pass, a program owns a tile of rows of one KV head (GQA), and steps through the keys that they see.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from opreg_triton.kernels.common import INFINITY, LOG2_E, Place, await_inputs, element, head_at
from opreg_triton.kernels.gradients import add_head_product, empty_head_sum, recompute, store_head_sum
from opreg_triton.kernels.loads import Channels, Source, load_channels, load_tile, place_keys
from opreg_triton.kernels.mask import KeyRange, Mask, ranges_of_rows, row_range, tile_ranges, visible, within_key_range
from opreg_triton.kernels.schedule import Batch, describe, edge_step, locate, steps_over
from opreg_triton.kernels.softmax import Alibi, Scoring
from opreg_triton.views import Vector


class Rows(NamedTuple):
    """What a program holds of its tile."""

    q: Channels
    grad_out: tl.tensor
    log_sums: tl.tensor
    deltas: tl.tensor


class Edge(NamedTuple):
    """What a step needs if some row may not see some of its keys."""

    rows: KeyRange
    stop: tl.tensor | None  # later keys may not exist, or hold NaN; None to load just those that a row sees


@triton.jit(
    do_not_specialize=["window", "sequences", "queries", "keys", "tokens"],
    do_not_specialize_on_alignment=["q_bounds", "k_bounds"],
)
def grad_query(
    gradient: tl.tensor,
    sink_terms: tl.tensor,
    out: tl.tuple,
    lse: tl.tuple,
    grad_lse: tl.tuple,
    sinks: tl.tuple,
    query: tl.tuple,
    key: tl.tuple,
    value: tl.tuple,
    grad_out: tl.tuple,
    terms: tl.tuple,
    q_bounds: tl.tensor,
    q_bounds_stride: tl.tensor,
    k_bounds: tl.tensor,
    k_bounds_stride: tl.tensor,
    scale: tl.tensor,
    soft_cap: tl.tensor,
    window: tl.tensor,
    key_range: tl.tuple,
    alibi_slopes: tl.tuple,
    sequences: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    tokens: tl.tensor,
    TRAITS: tl.constexpr,
) -> None:
    """`sink_terms` is laid out like `terms`. Its sum over the tokens is the gradient of the sinks."""
    GROUP: tl.constexpr = TRAITS.group
    ROWS: tl.constexpr = TRAITS.tile_rows
    KEYS: tl.constexpr = TRAITS.tile_keys
    SCORE: tl.constexpr = terms.log_sums.dtype.element_ty
    slots = tl.num_programs(0) // TRAITS.kv_heads
    kv_head = tl.program_id(0) // slots  # a head's tiles share its keys in L2
    await_inputs(TRAITS.sm)

    # Find the tile. If the bounds are unsound, the tiles cover all query rows, to fill them with NaN.
    batch = Batch(
        Vector(q_bounds, q_bounds_stride),
        Vector(k_bounds, k_bounds_stride),
        Vector(None, 0),
        sequences,
        queries,
        keys,
        window,
    )
    task = locate(batch, tl.program_id(0) % slots, 0, GROUP, ROWS, False)
    sequence = describe(batch, task.sequence)
    q_len = tl.where(task.has_sound_bounds, sequence.q_len, queries)
    if (task.tile < 0) | (task.tile * ROWS >= q_len * GROUP):
        return
    row = task.tile * ROWS + tl.arange(0, ROWS)
    token = row // GROUP
    head = kv_head * GROUP + row % GROUP
    exists = row < q_len * GROUP
    outer = task.sequence if q_bounds is None else 0
    place = Place(outer, tl.where(task.has_sound_bounds, sequence.q_start, 0) + token)
    index = tl.cast(outer, tl.int64) * queries + place.inner  # among all tokens
    one_or_nan = tl.where(task.has_sound_bounds, 1.0, float("nan"))

    # Work out the terms of its rows.
    do = load_tile(grad_out, place, head, exists, 0, TRAITS.value_channels, TRAITS.value_size)
    o = load_tile(out, place, head, exists, 0, TRAITS.value_channels, TRAITS.value_size)
    deltas = tl.sum(do.to(tl.float32) * o.to(tl.float32), 1)
    if grad_lse is not None:
        deltas -= tl.load(head_at(grad_lse, place.outer, place.inner, head), exists, other=0)
    row_lse = tl.load(head_at(lse, place.outer, place.inner, head), exists, other=0)
    rows = Rows(load_channels(query, place, head, exists, TRAITS), do, row_lse.to(SCORE) * LOG2_E, deltas)
    term = head.to(tl.int64) * tokens + index
    tl.store(terms.log_sums + term, rows.log_sums, exists)
    tl.store(terms.deltas + term, deltas, exists)
    if sinks is not None:
        sink_weights = tl.exp(element(sinks, head, exists).to(tl.float32) - row_lse)
        tl.store(sink_terms + term, tl.where(row_lse == -INFINITY, 0.0, -sink_weights * deltas) * one_or_nan, exists)

    # Find its keys.
    mask = Mask(q_len, tl.where(task.has_sound_bounds, sequence.k_len, 0), window)
    last_token = tl.minimum((task.tile * ROWS + ROWS - 1) // GROUP, q_len - 1)
    seen = tile_ranges(mask, task.tile * ROWS // GROUP, last_token)
    ranges = row_range(mask, token)
    if key_range is not None:
        ranges = within_key_range(ranges, key_range, place, exists)
        seen = ranges_of_rows(ranges, exists)

    # Sum over them.
    scale = tl.cast(scale, SCORE)
    if soft_cap is None:
        scoring = Scoring(scale * LOG2_E, None)
    else:
        scoring = Scoring(tl.cast(soft_cap, SCORE) * LOG2_E, scale / tl.cast(soft_cap, SCORE))
    source = Source(key, value, kv_head, Vector(None, 0), outer, sequence.k_start, None)
    edge = Edge(ranges, seen.any_row.stop if key_range is None else None)
    alibi = None if alibi_slopes is None else Alibi(element(alibi_slopes, head, exists), mask.k_len - q_len + token)
    total = empty_head_sum(ROWS, TRAITS)
    steps = steps_over(seen.any_row, seen.every_row, KEYS)
    for step in range(steps.plain_from, steps.plain_from + steps.plain):
        total = _step(total, rows, source, seen.any_row.start + step * KEYS, scoring, alibi, edge, False, TRAITS)
    for step in tl.range(steps.edges, num_stages=1):  # too few to fill a pipeline
        first_key = seen.any_row.start + edge_step(steps, step) * KEYS
        total = _step(total, rows, source, first_key, scoring, alibi, edge, True, TRAITS)
    store_head_sum(gradient, index * (TRAITS.kv_heads * GROUP) + head, exists, total, scale * one_or_nan, TRAITS)


@triton.jit
def _step(
    total: tl.tuple,
    rows: tl.tuple,
    source: tl.tuple,
    first_key: tl.tensor,
    scoring: tl.tuple,
    alibi: tl.tuple,
    edge: tl.tuple,
    AT_EDGE: tl.constexpr,
    TRAITS: tl.constexpr,
) -> Any:
    """Add one tile of keys to dQ. Unless it is AT_EDGE, every row sees all of them."""
    KEYS: tl.constexpr = TRAITS.tile_keys
    exists = tl.full([KEYS], 1, tl.int1)
    if AT_EDGE:
        is_seen = visible(first_key, edge.rows, None, KEYS)
        exists = (
            tl.max(is_seen.to(tl.int32), 0) > 0 if edge.stop is None else first_key + tl.arange(0, KEYS) < edge.stop
        )
    place = place_keys(source, first_key, exists, 1)
    k = load_channels(source.key, place, source.kv_head, exists, TRAITS)
    v = load_tile(source.value, place, source.kv_head, exists, 0, TRAITS.value_channels, TRAITS.value_size)

    tile = recompute(rows.q, k, rows.log_sums[:, None], scoring, alibi, first_key, TRAITS)
    grad_weights = tl.dot(rows.grad_out, tl.trans(v), input_precision="ieee")
    grad_scores = tile.gains * (grad_weights - rows.deltas[:, None])
    if AT_EDGE:
        grad_scores = tl.where(is_seen, grad_scores, 0.0)
    return add_head_product(total, grad_scores, k, TRAITS)
