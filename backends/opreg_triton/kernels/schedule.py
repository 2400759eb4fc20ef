"""Which rows and keys a program of the attention kernel takes, worked out on the device from the lengths.

A sequence's rows are its (token, query head) pairs for one KV head, cut into tiles. When the keys are split,
each tile has parts in proportion to its keys, so a skewed batch spreads evenly. Parts are numbered through
the batch as slots. Query rows past the last sequence count as one more sequence, which has no keys.
"""

from typing import Any

import triton
import triton.language as tl

from opreg_triton.kernels.common import element

AT_ONCE = tl.constexpr(256)  # sequences in one step of a scan
FEWEST_KEYS = tl.constexpr(128)  # of a part


@triton.jit
def describe(batch: tl.tuple, sizes: tl.tuple, sequence: tl.tensor) -> Any:
    """First query, queries, first key, keys; whether the bounds are sound, and whether the length is."""
    sequences, queries, keys = sizes
    is_real = sequence < sequences
    q_start, q_len = sequence * 0, tl.where(is_real, queries, 0)
    k_start, k_len = sequence * 0, tl.where(is_real, keys, 0)
    is_sound = sequence >= 0
    fits = sequence >= 0
    if len(batch.q_bounds) > 0:
        q_start, q_len, is_sound = _span(batch.q_bounds, sequence, sequences, queries)
    if len(batch.k_bounds) > 0:
        k_start, k_len, rises = _span(batch.k_bounds, sequence, sequences, keys)
        k_len, is_sound = tl.where(is_real, k_len, 0), is_sound & rises
    if len(batch.kv_lens) > 0:
        length = element(batch.kv_lens, sequence, is_real)
        fits = (length >= 0) & (length <= keys)
        k_len = tl.where(fits, length, 0).to(tl.int32)
    return q_start, q_len, k_start, k_len, is_sound, fits


@triton.jit
def _span(bounds: tl.tuple, sequence: tl.tensor, sequences: tl.tensor, rows: tl.tensor) -> Any:
    start = element(bounds, sequence, sequence <= sequences)
    stop = tl.where(sequence == sequences, rows, element(bounds, sequence + 1, sequence < sequences))
    is_sound = (start >= 0) & (start <= stop) & (stop <= rows) & ((sequence > 0) | (start == 0))
    return start.to(tl.int32), tl.where(is_sound, stop - start, 0).to(tl.int32), is_sound


@triton.jit
def _work(
    batch: tl.tuple, sizes: tl.tuple, sequence: tl.tensor, window: tl.tensor, GROUP: tl.constexpr, ROWS: tl.constexpr
) -> Any:
    """Tiles, the most keys that one of them sees, and whether the bounds are sound."""
    _, q_len, _, k_len, is_sound, _ = describe(batch, sizes, sequence)
    return tl.cdiv(q_len * GROUP, ROWS), tl.minimum(k_len - q_len, window) + q_len, is_sound


@triton.jit
def _parts(keys: tl.tensor, chunk: tl.tensor, SPLIT: tl.constexpr) -> Any:
    return tl.maximum(tl.cdiv(keys, chunk), 1) if SPLIT else 1


@triton.jit
def locate(
    batch: tl.tuple,
    sizes: tl.tuple,
    slot: tl.tensor,
    spare_slots: tl.tensor,
    window: tl.tensor,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    SPLIT: tl.constexpr,
) -> Any:
    """The slot's sequence, tile and part, the tile's parts, and whether the whole batch's bounds are sound."""
    sequences, chunk, is_sound = sizes[0], FEWEST_KEYS, slot >= 0
    if len(batch.q_bounds) == 0 and (len(batch.kv_lens) == 0 or not SPLIT):  # all sequences have the same slots
        tiles, keys, _ = _work(batch, sizes, slot * 0, window, GROUP, ROWS)
        if SPLIT:
            chunk = _chunk(keys.to(tl.int64) * tiles * sequences, spare_slots)
        slots = tiles * _parts(keys, chunk, SPLIT)
        sequence, first = slot // slots, slot - slot % slots
    else:
        if SPLIT:
            total = tl.zeros([AT_ONCE], tl.int64)
            for start in range(0, sequences, AT_ONCE):
                some_tiles, some_keys, _sound = _work(batch, sizes, start + tl.arange(0, AT_ONCE), window, GROUP, ROWS)
                total += some_keys.to(tl.int64) * some_tiles
            chunk = _chunk(tl.sum(total), spare_slots)
        sequence, first, passed = slot * 0, slot * 0, slot * 0
        for start in range(0, sequences + 1, AT_ONCE):
            some_tiles, some_keys, rises = _work(batch, sizes, start + tl.arange(0, AT_ONCE), window, GROUP, ROWS)
            counts = some_tiles * _parts(some_keys, chunk, SPLIT)
            is_before = passed + tl.cumsum(counts) <= slot
            sequence += tl.sum(is_before.to(tl.int32))
            first += tl.sum(tl.where(is_before, counts, 0))
            passed += tl.sum(counts)
            if len(batch.q_bounds) > 0:
                is_sound &= tl.min(rises.to(tl.int32)) > 0
        tiles, keys, _ = _work(batch, sizes, sequence, window, GROUP, ROWS)
    parts = tl.where(is_sound, _parts(keys, chunk, SPLIT), 1)
    tile = tl.where(is_sound, tiles - 1 - (slot - first) // parts, slot)  # the last, and longest, comes first
    return sequence, tile, (slot - first) % parts, parts, is_sound


@triton.jit
def _chunk(total: tl.tensor, spare_slots: tl.tensor) -> Any:
    return tl.maximum(tl.cdiv(total, spare_slots), FEWEST_KEYS).to(tl.int32)
