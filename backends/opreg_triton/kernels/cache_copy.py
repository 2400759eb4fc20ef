"""Copying out of a paged cache. A program owns a tile: of the heads that are read, or of one block."""

import triton
import triton.language as tl

from opreg_triton.kernels.common import Place, await_inputs, channels_at, element, head_at, only_if, scale_of
from opreg_triton.kernels.float8 import widened
from opreg_triton.kernels.packed import load_decoded, saturated, unrotated
from opreg_triton.kernels.rows import COUNTS, index_rows, inside, split_tile, tile_at
from opreg_triton.views import Vector

PAIRS_AT_ONCE = tl.constexpr(128)


@triton.jit(do_not_specialize=[*COUNTS, "blocks"], do_not_specialize_on_alignment=["slots"])
def read_cache(
    key_cache: tl.tuple,
    k_scale: tl.tuple,
    key: tl.tensor,
    value_cache: tl.tuple,
    v_scale: tl.tuple,
    value: tl.tensor,
    slots: tl.tensor,
    slot_stride: tl.tensor,
    count: tl.tensor,
    middles: tl.tensor,
    inners: tl.tensor,
    blocks: tl.tensor,
    TRAITS: tl.constexpr,
) -> None:
    """A row is a head of a token. `key` and `value` are contiguous."""
    tile, channels = split_tile(tl.program_id(0), TRAITS)
    row = index_rows(tile, count, middles, inners, TRAITS)
    await_inputs(TRAITS.sm)
    slot = element(Vector(slots, slot_stride), row.middle, row.exists)
    _read(key_cache, k_scale, key, row, inners, slot, blocks, channels, TRAITS.key_size, TRAITS.key_bits, TRAITS)
    _read(
        value_cache, v_scale, value, row, inners, slot, blocks, channels, TRAITS.value_size, TRAITS.value_bits, TRAITS
    )


@triton.jit
def _read(
    cache: tl.tuple,
    scale: tl.tuple,
    out: tl.tensor,
    row: tl.tuple,
    heads: tl.tensor,
    slot: tl.tensor,
    blocks: tl.tensor,
    channels: tl.tensor,
    SIZE: tl.constexpr,
    BITS: tl.constexpr,
    TRAITS: tl.constexpr,
) -> None:
    exists = inside(row, channels, SIZE)
    block = slot // TRAITS.block_size
    is_stored = (slot >= 0) & (block < blocks)
    if BITS > 0:  # a tile then has whole rows
        place = Place(block, slot % TRAITS.block_size)
        is_read = row.exists & is_stored
        values = load_decoded(cache, place, row.inner, is_read, 0, TRAITS.channels, SIZE, BITS, TRAITS.block_size)
        values = saturated(unrotated(values, SIZE) if BITS == 4 else values, out.dtype.element_ty)
    else:
        pointers = channels_at(head_at(cache, block, slot % TRAITS.block_size, row.inner), cache, channels)
        stored = tl.load(pointers, exists & is_stored[:, None])
        values = widened(stored, tl.float32) * scale_of(scale, row.inner, row.exists)[:, None]
    values = tl.where(is_stored[:, None], values, tl.where(slot < 0, 0.0, float("nan"))[:, None])
    tl.store(out + (row.middle * heads + row.inner)[:, None] * SIZE + channels[None, :], values, exists)


@triton.jit(
    do_not_specialize=[*COUNTS, "source_blocks", "target_blocks", "pair_count", "is_one_cache"],
    do_not_specialize_on_alignment=["pairs", "mark"],
)
def copy_blocks(
    source: tl.tuple,
    source_stride: tl.tensor,
    target: tl.tuple,
    target_stride: tl.tensor,
    pairs: tl.tensor,
    pair_stride: tl.tensor,
    column_stride: tl.tensor,
    mark: tl.tensor,
    count: tl.tensor,
    middles: tl.tensor,
    inners: tl.tensor,
    source_blocks: tl.tensor,
    target_blocks: tl.tensor,
    pair_count: tl.tensor,
    is_one_cache: tl.tensor,
    TRAITS: tl.constexpr,
) -> None:
    """`source` and `target` are the rows of block 0, and their strides lead to the other blocks."""
    tile, channels = split_tile(tl.program_id(0), TRAITS)
    tiles_per_block = tl.cdiv(count, TRAITS.rows)
    row = index_rows(tile % tiles_per_block, count, middles, inners, TRAITS)
    pair = pairs + tl.cast(tile // tiles_per_block, tl.int64) * pair_stride
    await_inputs(TRAITS.sm)
    read = tl.load(pair).to(tl.int64)
    written = tl.load(pair + column_stride).to(tl.int64)
    is_valid = (read >= 0) & (read < source_blocks) & (written >= 0) & (written < target_blocks)
    exists = only_if(is_valid, inside(row, channels, TRAITS.size))
    values = tl.load(tile_at(source, row, channels) + read * source_stride, exists)
    tl.store(tile_at(target, row, channels) + written * target_stride, values, exists)
    tl.store(mark, 1, ~is_valid)

    # A pair's tiles share out the others, to find one that writes its target from another source, or its source.
    for first in range(tile % tiles_per_block * PAIRS_AT_ONCE, pair_count, tiles_per_block * PAIRS_AT_ONCE):
        other = first + tl.arange(0, PAIRS_AT_ONCE)
        at, is_pair = pairs + other.to(tl.int64) * pair_stride, other < pair_count
        its_source, its_target = tl.load(at, is_pair), tl.load(at + column_stride, is_pair)
        meets = (its_target == written) | only_if(is_one_cache != 0, its_target == read)
        tl.store(mark + tl.zeros_like(other), 1, is_pair & meets & (its_source != read))
