"""The second kernel of attention's backward pass: dK and dV.

A program owns a tile of keys of one KV head. It steps through the queries that see them, and through that head's query
heads (GQA), so nothing is added atomically and the order of every sum is fixed. Where the tiles are too few to fill the
GPU, each has several programs, which take a part of its queries and write partial gradients.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from opreg_triton.kernels.common import LOG2_E, Place, await_inputs, element
from opreg_triton.kernels.gradients import (
    HeadSum,
    Sum,
    add_head_product,
    add_product,
    empty_head_sum,
    empty_sum,
    recompute,
    store_head_sum,
    store_sum,
)
from opreg_triton.kernels.loads import Channels, load_channels, load_tile
from opreg_triton.kernels.mask import (
    KeyRange,
    Mask,
    QueryRange,
    column_range,
    row_range,
    viewers_of,
    viewers_within_key_range,
    visible,
    visible_to,
    within_key_range,
)
from opreg_triton.kernels.schedule import Batch, describe, edge_step, locate, steps_over
from opreg_triton.kernels.softmax import Alibi, Scoring
from opreg_triton.views import Heads, RowTerms, Vector


class Keys(NamedTuple):
    """What a program holds of its tile."""

    k: Channels
    v: tl.tensor
    first: tl.tensor
    kv_head: tl.tensor


class Queries(NamedTuple):
    """Where one sequence's queries, and all that goes with them, lie."""

    query: Heads
    grad_out: Heads
    origin: Place  # of the first
    terms: RowTerms  # from the first on
    terms_stride: tl.tensor  # between heads
    mask: Mask


class Totals(NamedTuple):
    key: HeadSum
    value: Sum


@triton.jit(
    do_not_specialize=["window", "sequences", "queries", "keys", "tokens", "parts"],
    do_not_specialize_on_alignment=["q_bounds", "k_bounds"],
)
def grad_key_value(
    grad_key: tl.tensor,
    grad_value: tl.tensor,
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
    parts: tl.tensor,
    TRAITS: tl.constexpr,
) -> None:
    """The gradients are contiguous [all keys, KV heads, parts, size]."""
    GROUP: tl.constexpr = TRAITS.group
    ROWS: tl.constexpr = TRAITS.tile_rows
    KEYS: tl.constexpr = TRAITS.tile_keys
    SCORE: tl.constexpr = terms.log_sums.dtype.element_ty
    # The heads vary fastest, so that the long programs of all heads start before the short ones.
    kv_head = tl.program_id(0) % TRAITS.kv_heads
    part = tl.program_id(0) // TRAITS.kv_heads % parts
    slot = tl.program_id(0) // TRAITS.kv_heads // parts
    await_inputs(TRAITS.sm)

    # Find the tile, in a batch whose keys stand in for the queries. So keys past the last sequence count as one more,
    # which no query sees, and with unsound bounds the tiles cover all keys, to fill them with NaN.
    swapped_batch = Batch(
        Vector(k_bounds, k_bounds_stride),
        Vector(q_bounds, q_bounds_stride),
        Vector(None, 0),
        sequences,
        keys,
        queries,
        None,
    )
    task = locate(swapped_batch, slot, 0, 1, KEYS, False)
    swapped = describe(swapped_batch, task.sequence)
    is_sound = task.has_sound_bounds
    mask = Mask(tl.where(is_sound, swapped.k_len, 0), tl.where(is_sound, swapped.q_len, keys), window)
    if (task.tile < 0) | (task.tile * KEYS >= mask.k_len):
        return
    first_key = (tl.cdiv(mask.k_len, KEYS) - 1 - task.tile) * KEYS  # the first keys have the most queries
    exists = first_key + tl.arange(0, KEYS) < mask.k_len
    outer = task.sequence if q_bounds is None else 0
    place = Place(outer, tl.where(is_sound, swapped.q_start, 0) + first_key + tl.arange(0, KEYS))
    v = load_tile(value, place, kv_head, exists, 0, TRAITS.value_channels, TRAITS.value_size)
    tile = Keys(load_channels(key, place, kv_head, exists, TRAITS), v, first_key, kv_head)

    # Find its queries.
    origin = Place(outer, swapped.k_start)
    own_keys = KeyRange(first_key, tl.minimum(first_key + KEYS, mask.k_len))
    if key_range is None:
        viewers = viewers_of(mask, own_keys)
    else:
        viewers = viewers_within_key_range(mask, own_keys, key_range, origin)
    own = _own_queries(viewers.any_key, part, parts, ROWS)

    # Sum over them.
    scale = tl.cast(scale, SCORE)
    if soft_cap is None:
        scoring = Scoring(scale * LOG2_E, None)
    else:
        scoring = Scoring(tl.cast(soft_cap, SCORE) * LOG2_E, scale / tl.cast(soft_cap, SCORE))
    first_term = tl.cast(outer, tl.int64) * queries + origin.inner
    own_terms = RowTerms(terms.log_sums + first_term, terms.deltas + first_term)
    source = Queries(query, grad_out, origin, own_terms, tokens, mask)
    totals = Totals(empty_head_sum(KEYS, TRAITS), empty_sum(KEYS, TRAITS.value_channels))
    steps = steps_over(own, viewers.every_key, ROWS)
    for step in range(steps.plain * GROUP):
        first = own.start + (steps.plain_from + step // GROUP) * ROWS
        totals = _step(totals, tile, source, first, step % GROUP, scoring, alibi_slopes, None, False, TRAITS)
    for step in range(steps.edges * GROUP):
        first = own.start + edge_step(steps, step // GROUP) * ROWS
        totals = _step(totals, tile, source, first, step % GROUP, scoring, alibi_slopes, key_range, True, TRAITS)

    index = ((tl.cast(outer, tl.int64) * keys + place.inner) * TRAITS.kv_heads + kv_head) * parts + part
    one_or_nan = tl.where(is_sound, 1.0, float("nan"))
    if TRAITS.has_grad_key:
        store_head_sum(grad_key, index, exists, totals.key, scale * one_or_nan, TRAITS)
    if TRAITS.has_grad_value:
        store_sum(grad_value, index, exists, totals.value, one_or_nan, 0, TRAITS.value_size)


@triton.jit
def _own_queries(queries: tl.tuple, part: tl.tensor, parts: tl.tensor, ROWS: tl.constexpr) -> Any:
    """The program's part of its tile's queries. Only the last part that has any ends amid a step."""
    share = tl.cdiv(tl.cdiv(queries.stop - queries.start, parts), ROWS) * ROWS
    start = tl.minimum(queries.start + part * share, queries.stop)
    return QueryRange(start, tl.minimum(start + share, queries.stop))


@triton.jit
def _step(
    totals: tl.tuple,
    tile: tl.tuple,
    source: tl.tuple,
    first_query: tl.tensor,
    member: tl.tensor,
    scoring: tl.tuple,
    alibi_slopes: tl.tuple,
    key_range: tl.tuple,
    AT_EDGE: tl.constexpr,
    TRAITS: tl.constexpr,
) -> Any:
    """Add a tile of queries, of one `member` of the group of heads. Unless it is AT_EDGE, each sees all the keys."""
    KEYS: tl.constexpr = TRAITS.tile_keys
    mask = source.mask
    token = first_query + tl.arange(0, TRAITS.tile_rows)
    head = tile.kv_head * TRAITS.group + member
    place = Place(source.origin.outer, source.origin.inner + token)
    exists = token < mask.q_len if AT_EDGE else tl.full(token.shape, 1, tl.int1)
    q = load_channels(source.query, place, head, exists, TRAITS)
    do = load_tile(source.grad_out, place, head, exists, 0, TRAITS.value_channels, TRAITS.value_size)
    term = tl.cast(head, tl.int64) * source.terms_stride + token
    log_sums = tl.load(source.terms.log_sums + term, exists, other=0)
    keys = tile.first + tl.arange(0, KEYS)
    if AT_EDGE and key_range is None:
        is_seen = visible_to(first_query, column_range(mask, keys), TRAITS.tile_rows)
    elif AT_EDGE:
        rows = within_key_range(row_range(mask, token), key_range, place, exists)
        is_seen = tl.trans(visible(tile.first, rows, None, KEYS))
    alibi = None
    if alibi_slopes is not None:
        alibi = Alibi(tl.broadcast_to(element(alibi_slopes, head, True), [KEYS]), keys)

    # Both tiles are masked, since a key or value that no query sees may hold NaN.
    recomputed = recompute(tile.k, q, log_sums[None, :], scoring, alibi, mask.k_len - mask.q_len + first_query, TRAITS)
    grad_key = totals.key
    grad_value = totals.value
    if TRAITS.has_grad_value:
        weights = tl.where(is_seen, recomputed.weights, 0.0) if AT_EDGE else recomputed.weights
        grad_value = add_product(grad_value, weights, do)
    if TRAITS.has_grad_key:
        deltas = tl.load(source.terms.deltas + term, exists, other=0)
        grad_weights = tl.dot(tile.v, tl.trans(do), input_precision="ieee")
        grad_scores = recomputed.gains * (grad_weights - deltas[None, :])
        grad_key = add_head_product(
            grad_key, tl.where(is_seen, grad_scores, 0.0) if AT_EDGE else grad_scores, q, TRAITS
        )
    return Totals(grad_key, grad_value)
