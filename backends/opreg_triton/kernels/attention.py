"""Attention with an online softmax, dense or paged, for prefill and decode alike.

A program owns a tile of rows of one KV head, so that head's query heads share every read (GQA). It takes all of the
tile's keys and stores the result. Or it takes a part of them (split-KV), and leaves its result in the workspace for
`merge_parts`. Without a workspace, nothing is split.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from opreg_triton.kernels.common import (
    INFINITY,
    LOG2_E,
    Place,
    await_inputs,
    channels_at,
    element,
    head_at,
    scale_of,
)
from opreg_triton.kernels.float8 import is_float8, widened
from opreg_triton.kernels.loads import Channels, Source, has_bad_block, load_channels, load_tile, place_keys
from opreg_triton.kernels.mask import (
    KeyRange,
    Mask,
    TileRanges,
    Tree,
    count_skipped,
    key_positions,
    ranges_of_rows,
    row_range,
    row_range_in_tree,
    sequence_range,
    tile_ranges,
    visible,
    within_key_range,
)
from opreg_triton.kernels.merge import Header, area_of, store_header, store_part
from opreg_triton.kernels.packed import load_decoded, rotated, saturated, unrotated
from opreg_triton.kernels.schedule import Batch, describe, edge_step, in_shorter_steps, locate, steps_over
from opreg_triton.kernels.softmax import (
    Alibi,
    Scoring,
    accumulate,
    begin,
    biased,
    biased_at,
    capped,
    finish,
    uncapped_factor,
    weigh,
    where_rows,
    with_sink,
)
from opreg_triton.views import Vector


class Edge(NamedTuple):
    """What a step needs if some row may not see some of its keys."""

    loaded: KeyRange | None  # the other keys may not exist, or hold NaN; None to load just those that a row sees
    rows: KeyRange  # for each row
    tree: Tree | None


@triton.jit(
    do_not_specialize=[
        "window",
        "sequences",
        "queries",
        "keys",
        "cache_blocks",
        "table_stride",
        "tree_width",
        "spare_slots",
        "area_rows",
    ],
    do_not_specialize_on_alignment=["q_bounds", "k_bounds", "kv_lens", "table"],
)
def attention(
    query: tl.tuple,
    out: tl.tuple,
    lse: tl.tensor,
    workspace: tl.tensor,
    key: tl.tuple,
    value: tl.tuple,
    q_scale: tl.tuple,
    k_scale: tl.tuple,
    v_scale: tl.tuple,
    q_bounds: tl.tensor,
    q_bounds_stride: tl.tensor,
    k_bounds: tl.tensor,
    k_bounds_stride: tl.tensor,
    kv_lens: tl.tensor,
    kv_lens_stride: tl.tensor,
    table: tl.tensor,
    entry_stride: tl.tensor,
    scale: tl.tensor,
    soft_cap: tl.tensor,
    window: tl.tensor,
    sinks: tl.tuple,
    key_range: tl.tuple,
    tree_mask: tl.tuple,
    alibi_slopes: tl.tuple,
    sequences: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    cache_blocks: tl.tensor,
    table_stride: tl.tensor,
    tree_width: tl.tensor,
    spare_slots: tl.tensor,
    area_rows: tl.tensor,
    TRAITS: tl.constexpr,
) -> None:
    SPLIT: tl.constexpr = workspace is not None
    HAS_GAPS: tl.constexpr = key_range is not None or tree_mask is not None  # keys amid a tile's that no row sees
    GROUP: tl.constexpr = TRAITS.group
    ROWS: tl.constexpr = TRAITS.tile_rows
    KEYS: tl.constexpr = TRAITS.tile_keys
    # The heads run side by side, so that all begin with their longest tiles. Too many would share no keys in L2.
    TOGETHER: tl.constexpr = TRAITS.kv_heads if TRAITS.kv_heads <= 32 else min(TRAITS.kv_heads & -TRAITS.kv_heads, 16)
    slot = tl.program_id(0) // TOGETHER
    kv_head = tl.program_id(0) % TOGETHER
    if TRAITS.kv_heads > TOGETHER:
        slots = tl.num_programs(0) // TRAITS.kv_heads
        kv_head += slot // slots * TOGETHER
        slot %= slots
    await_inputs(TRAITS.sm)

    # Find the tile. If the bounds are unsound, the tiles cover all query rows, to fill them with NaN.
    batch = Batch(
        Vector(q_bounds, q_bounds_stride),
        Vector(k_bounds, k_bounds_stride),
        Vector(kv_lens, kv_lens_stride),
        sequences,
        queries,
        keys,
        window,
    )
    task = locate(batch, slot, spare_slots, GROUP, ROWS, SPLIT)
    sequence = describe(batch, task.sequence)
    q_start = tl.where(task.has_sound_bounds, sequence.q_start, 0)
    q_len = tl.where(task.has_sound_bounds, sequence.q_len, queries)
    outer = task.sequence if q_bounds is None else task.sequence * 0
    tile_rows = tl.where(task.tile < 0, 0, tl.minimum(q_len * GROUP - task.tile * ROWS, ROWS))
    if SPLIT:
        area = area_of(workspace, slot * TRAITS.kv_heads + kv_head, area_rows, TRAITS.value_channels)
        if slot < 2 * spare_slots:
            store_header(area, Header(task.parts, task.part, tile_rows, task.tile * ROWS, outer, q_start))
    if tile_rows <= 0:
        return
    row = task.tile * ROWS + tl.arange(0, ROWS)
    token = row // GROUP
    head = kv_head * GROUP + row % GROUP
    exists = row < q_len * GROUP
    place = Place(outer, q_start + token)
    q = load_channels(query, place, head, exists, TRAITS)
    if is_float8(q.first.dtype):  # both products are taken in the result's dtype, which holds every float8 exactly
        q = Channels(widened(q.first, out.data.dtype.element_ty), widened(q.more, out.data.dtype.element_ty))
    if TRAITS.key_bits == 4:
        first = rotated(q.first.to(tl.float32), 0, TRAITS.head_size).to(q.first.dtype)
        q = Channels(first, rotated(q.more.to(tl.float32), TRAITS.channels, TRAITS.head_size).to(q.first.dtype))

    # Find its keys.
    mask = Mask(q_len, sequence.k_len, window)
    last_token = tl.minimum((task.tile * ROWS + ROWS - 1) // GROUP, q_len - 1)
    seen = tile_ranges(mask, task.tile * ROWS // GROUP, last_token)
    rows = row_range(mask, token)
    first_new_key = sequence.k_len - q_len
    is_invalid = ~(task.has_sound_bounds & sequence.has_sound_length)
    tree = None
    if tree_mask is not None:
        starts = head_at(tree_mask, place.outer, place.inner, 0)
        tree = Tree(starts, tree_mask.element_stride, exists, first_new_key, token, tl.minimum(q_len, tree_width))
    if TRAITS.has_tree_window:
        rows = row_range_in_tree(mask, tree)
        # No window begins before the root's. With the least of `rows.start`, Triton 3.7 would not pipeline the steps.
        seen = TileRanges(KeyRange(sequence_range(mask).start, seen.any_row.stop), seen.every_row)
    if key_range is not None:
        rows = within_key_range(rows, key_range, place, exists)
        seen = ranges_of_rows(rows, exists)
    if tree_mask is not None:
        seen = TileRanges(seen.any_row, KeyRange(seen.every_row.start, tl.minimum(seen.every_row.stop, first_new_key)))
        is_invalid |= (q_len > tree_width) & (task.sequence < sequences)
    own = _own_keys(seen.any_row, task, TRAITS, SPLIT)
    blocks = Vector(None if table is None else table + task.sequence.to(tl.int64) * table_stride, entry_stride)
    # A bad block invalidates its whole sequence, so the outer parts look beyond their tile's keys. Which blocks a mask
    # with gaps uses shows only in the steps, where a bad one invalidates the rows that see it.
    if table is not None and not HAS_GAPS:
        used = sequence_range(mask)
        start = tl.where(task.part == 0, used.start, own.start)
        stop = tl.where(is_invalid, 0, tl.where(task.part == task.parts - 1, used.stop, own.stop))
        is_invalid |= has_bad_block(blocks, KeyRange(start, stop), cache_blocks, TRAITS.block_size)
    own = KeyRange(own.start, tl.where(is_invalid, own.start, own.stop))

    # Attend to them.
    if TRAITS.is_negated:
        q = Channels(-q.first, -q.more)
    SCORE: tl.constexpr = tl.float64 if TRAITS.has_float64_scores else tl.float32
    descale = scale_of(q_scale, kv_head, kv_head >= 0).to(SCORE) * scale_of(k_scale, kv_head, kv_head >= 0)
    if TRAITS.key_bits == 4:  # rotating both has divided q.k by this
        descale *= min(TRAITS.head_size & -TRAITS.head_size, 128)
    scale = tl.cast(scale, SCORE) * descale
    if soft_cap is None:
        scoring = Scoring(uncapped_factor(scale), None)
    else:
        scoring = Scoring(tl.cast(soft_cap, SCORE) * LOG2_E, scale / tl.cast(soft_cap, SCORE))
    source = Source(
        key,
        value,
        kv_head,
        blocks,
        task.sequence if k_bounds is None else 0,
        sequence.k_start,
        cache_blocks if table is not None and HAS_GAPS else None,
    )
    edge = Edge(
        None if HAS_GAPS else KeyRange(seen.any_row.start, own.stop),
        KeyRange(rows.start, tl.minimum(rows.stop, own.stop)),
        tree,
    )
    depth = token
    if alibi_slopes is not None and tree_mask is not None:
        depth = token - count_skipped(tree, token)
    alibi = None if alibi_slopes is None else Alibi(element(alibi_slopes, head, exists), first_new_key + depth)
    state = begin(ROWS, TRAITS.value_channels, SCORE)
    EDGE_KEYS: tl.constexpr = TRAITS.edge_keys or KEYS
    if TRAITS.edge_keys:
        steps = steps_over(own, seen.every_row, KEYS)
        for step in range(steps.plain_from, steps.plain_from + steps.plain):
            state = _step(state, q, source, own.start + step * KEYS, scoring, alibi, edge, False, KEYS, TRAITS)
        steps = in_shorter_steps(steps, own, KEYS, EDGE_KEYS)
    else:
        steps = steps_over(own, None, KEYS)
    # A pipeline would keep several tiles of a tree in shared memory, for which a large tile leaves no room.
    for step in tl.range(steps.edges, num_stages=1 if TRAITS.edge_keys and HAS_GAPS else None):
        first_key = own.start + edge_step(steps, step) * EDGE_KEYS
        state = _step(state, q, source, first_key, scoring, alibi, edge, True, EDGE_KEYS, TRAITS)
    if sinks is not None:
        sink = element(sinks, head, exists).to(tl.float32)
        state = with_sink(state, tl.where((task.part == 0) & (task.sequence < sequences), sink, -INFINITY))
    result = finish(state, scale_of(v_scale, kv_head, kv_head >= 0), is_invalid)
    output = result.out
    if TRAITS.value_bits == 4:
        output = unrotated(output, TRAITS.value_size)
    if TRAITS.value_bits > 0:
        output = saturated(output, out.data.dtype.element_ty)

    # Store the result.
    channels = tl.arange(0, TRAITS.value_channels)
    is_inside = exists[:, None] & (channels < TRAITS.value_size)[None, :]
    index = (tl.cast(place.outer, tl.int64) * queries + q_start + token) * (TRAITS.kv_heads * GROUP) + head
    if SPLIT and task.parts > 1:
        store_part(area, output, result.log_sum, exists)
    else:
        tl.store(channels_at(head_at(out, place.outer, place.inner, head), out, channels), output, is_inside)
        if lse is not None:
            tl.store(lse + index, result.log_sum / LOG2_E, exists)


@triton.jit
def _own_keys(keys: tl.tuple, task: tl.tuple, TRAITS: tl.constexpr, SPLIT: tl.constexpr) -> Any:
    """The program's part of its tile's keys."""
    start = keys.start
    stop = keys.stop
    if TRAITS.is_invariant:
        start = start // TRAITS.tile_keys * TRAITS.tile_keys
    elif TRAITS.tile_keys % TRAITS.block_size == 0:  # as `place_keys` expects
        start = start // TRAITS.block_size * TRAITS.block_size
    if SPLIT:
        share = tl.cdiv(tl.cdiv(stop - start, task.parts), TRAITS.tile_keys) * TRAITS.tile_keys
        start = tl.minimum(start + task.part * share, stop)
        stop = tl.minimum(start + share, stop)
    return KeyRange(start, stop)


@triton.jit
def _step(
    state: tl.tuple,
    q: tl.tuple,
    source: tl.tuple,
    first_key: tl.tensor,
    scoring: tl.tuple,
    alibi: tl.tuple,
    edge: tl.tuple,
    AT_EDGE: tl.constexpr,
    KEYS: tl.constexpr,
    TRAITS: tl.constexpr,
) -> Any:
    """Take in one tile of keys. Unless it is AT_EDGE, every row sees all of them."""
    DTYPE: tl.constexpr = q.first.dtype
    if not AT_EDGE:
        exists = tl.full([KEYS], 1, tl.int1)
    elif edge.loaded is None:
        is_seen = visible(first_key, edge.rows, edge.tree, KEYS)
        exists = tl.max(is_seen.to(tl.int32), 0) > 0
    else:
        keys = first_key + tl.arange(0, KEYS)
        exists = (keys >= edge.loaded.start) & (keys < edge.loaded.stop)
    head = source.kv_head
    place = place_keys(source, first_key, exists, TRAITS.block_size)
    if source.cache_blocks is not None:
        is_bad = (place.outer < 0) | (place.outer >= source.cache_blocks)
        exists &= ~is_bad

    k = _load(source.key, place, head, exists, 0, TRAITS.channels, False, DTYPE, TRAITS)
    products = tl.dot(q.first, tl.trans(k), input_precision="ieee")
    if TRAITS.more_channels > 0:
        more = _load(source.key, place, head, exists, TRAITS.channels, TRAITS.more_channels, False, DTYPE, TRAITS)
        products = tl.dot(q.more, tl.trans(more), products, input_precision="ieee")
    scores = capped(products, scoring, TRAITS.sm > 0 and not DTYPE.is_fp32())
    factor = scoring.factor
    if alibi is not None:
        if AT_EDGE and edge.tree is not None:
            scores = biased_at(scores, scoring, alibi, first_key, key_positions(first_key, edge.tree, KEYS))
        else:
            scores = biased(scores, scoring, alibi, first_key)
        factor = tl.full([], 1, scores.dtype)
    if source.cache_blocks is not None:
        scores = tl.where(is_bad[None, :], float("nan"), scores)
    if AT_EDGE:
        if edge.loaded is not None:
            is_seen = visible(first_key, edge.rows, None, KEYS)
        scores = tl.where(is_seen, scores, -INFINITY)

    weights = weigh(state, scores, factor)
    if TRAITS.is_latent:  # any channels past the value's are summed too, but never stored
        v = k
    else:
        v = _load(source.value, place, head, exists, 0, TRAITS.value_channels, True, DTYPE, TRAITS)
    later = accumulate(state, weights, v)
    if TRAITS.is_invariant and DTYPE.is_fp32():  # even a step without keys would fold Kahan's errors into the sums
        later = where_rows(tl.max(scores, 1) == -INFINITY, state, later)
    return later


@triton.jit
def _load(
    cache: tl.tuple,
    place: tl.tuple,
    head: tl.tensor,
    exists: tl.tensor,
    FIRST: tl.constexpr,
    COUNT: tl.constexpr,
    IS_VALUE: tl.constexpr,
    DTYPE: tl.constexpr,
    TRAITS: tl.constexpr,
) -> Any:
    """COUNT channels of a tile's keys or values, ready to be multiplied."""
    SIZE: tl.constexpr = TRAITS.value_size if IS_VALUE else TRAITS.head_size
    BITS: tl.constexpr = TRAITS.value_bits if IS_VALUE else TRAITS.key_bits
    if BITS > 0:
        tile = load_decoded(cache, place, head, exists, FIRST, COUNT, SIZE, BITS, TRAITS.block_size)
        tile = (saturated(tile, DTYPE) if DTYPE.is_fp16() else tile).to(DTYPE)
    else:
        tile = widened(load_tile(cache, place, head, exists, FIRST, COUNT, SIZE), DTYPE)
    return tile
