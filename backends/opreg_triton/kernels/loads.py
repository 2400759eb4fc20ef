"""Loading tiles of queries, keys and values, from dense tensors or through a block table."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from opreg_triton.kernels.common import Place, channels_at, head_at
from opreg_triton.views import Heads, Vector

BLOCKS_AT_ONCE = tl.constexpr(512)  # that one step checks


class Source(NamedTuple):
    """Where the keys and values of one sequence and one KV head lie."""

    key: Heads
    value: Heads
    kv_head: tl.tensor
    blocks: Vector  # the sequence's row of the block table; its data is None in a dense call
    outer: tl.tensor  # a dense sequence's index in the batch, and its first key
    k_start: tl.tensor
    cache_blocks: tl.tensor | None  # None if the blocks have been checked beforehand


class Channels(NamedTuple):
    """A tile of queries or keys, or of their gradients, by the `channels` and `more_channels` of the traits."""

    first: tl.tensor
    more: tl.tensor  # unused if there are no more


@triton.jit
def place_keys(source: tl.tuple, first_key: tl.tensor, exists: tl.tensor, BLOCK_SIZE: tl.constexpr) -> Any:
    """The Place of each key of a tile."""
    KEYS: tl.constexpr = exists.shape[0]
    offsets = tl.arange(0, KEYS)
    if source.blocks.data is None:
        outer = source.outer
        inner = source.k_start + (first_key + offsets)
    else:
        if KEYS % BLOCK_SIZE == 0:  # tiles begin with a block, so a key's row in its block is the same in each
            entry = first_key // BLOCK_SIZE + offsets // BLOCK_SIZE
            inner = offsets % BLOCK_SIZE
        else:
            entry = (first_key + offsets) // BLOCK_SIZE
            inner = (first_key + offsets) % BLOCK_SIZE
        outer = tl.load(source.blocks.data + entry * source.blocks.stride, exists, other=0)
    return Place(outer, inner)


@triton.jit
def load_tile(
    heads: tl.tuple,
    place: tl.tuple,
    head: tl.tensor,
    exists: tl.tensor,
    FIRST: tl.constexpr,
    COUNT: tl.constexpr,
    SIZE: tl.constexpr,
) -> Any:
    """[rows, COUNT] channels from FIRST on, of heads that have SIZE. What does not exist is 0."""
    rows = head_at(heads, place.outer, place.inner, head)
    channels = FIRST + tl.arange(0, COUNT)
    is_inside = exists[:, None] if FIRST + COUNT <= SIZE else exists[:, None] & (channels < SIZE)[None, :]
    return tl.load(channels_at(rows, heads, channels), is_inside, other=0.0)


@triton.jit
def load_channels(heads: tl.tuple, place: tl.tuple, head: tl.tensor, exists: tl.tensor, TRAITS: tl.constexpr) -> Any:
    first = load_tile(heads, place, head, exists, 0, TRAITS.channels, TRAITS.head_size)
    more = first
    if TRAITS.more_channels > 0:
        more = load_tile(heads, place, head, exists, TRAITS.channels, TRAITS.more_channels, TRAITS.head_size)
    return Channels(first, more)


@triton.jit
def has_bad_block(blocks: tl.tuple, keys: tl.tuple, cache_blocks: tl.tensor, BLOCK_SIZE: tl.constexpr) -> Any:
    """Whether a key of the KeyRange `keys` lies in a block that the cache does not have."""
    stop = tl.cdiv(keys.stop, BLOCK_SIZE)
    is_bad = tl.zeros([BLOCKS_AT_ONCE], tl.int32)
    for start in range(keys.start // BLOCK_SIZE, stop, BLOCKS_AT_ONCE):
        entry = start + tl.arange(0, BLOCKS_AT_ONCE)
        block = tl.load(blocks.data + entry * blocks.stride, entry < stop, other=0)
        is_bad |= ((block < 0) | (block >= cache_blocks)).to(tl.int32)
    return tl.max(is_bad) > 0
