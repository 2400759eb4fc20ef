"""Which rows and keys a program of the attention kernel takes, worked out on the device from the lengths.

A sequence's rows are its (token, query head) pairs for one KV head, cut into tiles. When the keys are split,
each tile has parts in proportion to its keys, so a skewed batch spreads evenly. Parts are numbered through
the batch as slots. Those of split tiles come first, so that the longest work starts first. Query rows past the last
sequence count as one more sequence, which has no keys. So do those before the first, as sequence 0, in a batch that
has bounds for its keys.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from opreg_triton.kernels.common import element
from opreg_triton.kernels.mask import Mask, most_keys
from opreg_triton.views import Vector

AT_ONCE = tl.constexpr(256)  # sequences in one step of a scan
FEWEST_KEYS = tl.constexpr(128)  # of a part
UNSPLIT = tl.constexpr(2**31 - 1)  # keys of a part


class Batch(NamedTuple):
    """A vector's data is None if the call has no such tensor."""

    q_bounds: Vector
    k_bounds: Vector
    kv_lens: Vector
    sequences: tl.tensor
    queries: tl.tensor  # of each sequence or, with bounds, of all
    keys: tl.tensor  # of each sequence; with bounds, of all; with lengths, that a sequence has room for
    window: tl.tensor | None


class Span(NamedTuple):
    start: tl.tensor
    length: tl.tensor
    is_sound: tl.tensor


class Sequence(NamedTuple):
    q_start: tl.tensor
    q_len: tl.tensor
    k_start: tl.tensor
    k_len: tl.tensor
    has_sound_bounds: tl.tensor
    has_sound_length: tl.tensor


class Work(NamedTuple):
    tiles: tl.tensor
    keys: tl.tensor  # the most that one tile sees
    has_sound_bounds: tl.tensor


class Task(NamedTuple):
    sequence: tl.tensor
    tile: tl.tensor
    part: tl.tensor
    parts: tl.tensor  # of the tile
    has_sound_bounds: tl.tensor  # in the whole batch


class Steps(NamedTuple):
    """A program's loop over tiles. The plain steps need no mask; the others lie at the edges, before and after them."""

    plain_from: tl.tensor
    plain: tl.tensor
    edges: tl.tensor


@triton.jit
def describe(batch: tl.tuple, sequence: tl.tensor) -> Any:
    is_real = sequence < batch.sequences
    queries = Span(sequence * 0, tl.where(is_real, batch.queries, 0), sequence >= 0)
    keys = Span(sequence * 0, tl.where(is_real, batch.keys, 0), sequence >= 0)
    if batch.k_bounds.data is not None:
        queries = _span(batch.q_bounds, sequence, batch.sequences, batch.queries, 1)
    elif batch.q_bounds.data is not None:
        queries = _span(batch.q_bounds, sequence, batch.sequences, batch.queries, 0)
    has_sound_bounds = queries.is_sound
    has_sound_length = sequence >= 0
    k_len = keys.length
    if batch.k_bounds.data is not None:
        keys = _span(batch.k_bounds, sequence, batch.sequences, batch.keys, 1)
        has_sound_bounds &= keys.is_sound
        k_len = tl.where(is_real & (sequence > 0), keys.length, 0)
    if batch.kv_lens.data is not None:
        length = element(batch.kv_lens, sequence, is_real)
        has_sound_length = (length >= 0) & (length <= batch.keys)
        k_len = tl.where(has_sound_length, length, 0).to(tl.int32)
    return Sequence(queries.start, queries.length, keys.start, k_len, has_sound_bounds, has_sound_length)


@triton.jit
def locate(
    batch: tl.tuple,
    slot: tl.tensor,
    spare_slots: tl.tensor,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    SPLIT: tl.constexpr,
) -> Any:
    """The slot's Task, where a token has GROUP rows and a tile ROWS."""
    part_keys = slot * 0 + UNSPLIT
    is_sound = slot >= 0
    if batch.q_bounds.data is None and (batch.kv_lens.data is None or not SPLIT):  # all sequences have the same slots
        work = _work(batch, slot * 0, GROUP, ROWS)
        if SPLIT and spare_slots > 0:
            part_keys = _part_keys(work.keys.to(tl.int64) * work.tiles * batch.sequences, spare_slots)
        slots = work.tiles * _parts(work, part_keys, SPLIT)
        sequence = slot // slots
        within = slot % slots
    else:
        split_slots = slot * 0
        if SPLIT and spare_slots > 0:
            all_keys = tl.zeros([AT_ONCE], tl.int64)
            for start in range(0, batch.sequences, AT_ONCE):
                some = _work(batch, start + tl.arange(0, AT_ONCE), GROUP, ROWS)
                all_keys += some.keys.to(tl.int64) * some.tiles
            part_keys = _part_keys(tl.sum(all_keys), spare_slots)
            for start in range(0, batch.sequences, AT_ONCE):
                some = _work(batch, start + tl.arange(0, AT_ONCE), GROUP, ROWS)
                split_slots += tl.sum(tl.where(some.keys > part_keys, some.tiles * _parts(some, part_keys, SPLIT), 0))
        is_split = slot < split_slots
        sequence = slot * 0
        passed = tl.where(is_split, 0, split_slots)
        within = slot - passed
        for start in range(0, batch.sequences + 1, AT_ONCE):
            some = _work(batch, start + tl.arange(0, AT_ONCE), GROUP, ROWS)
            # Not `!=`: for AMD, Triton 3.8 and 3.9 may crash on comparing a boolean that they find to be constant.
            counts = tl.where((some.keys <= part_keys) ^ is_split, some.tiles * _parts(some, part_keys, SPLIT), 0)
            is_before = passed + tl.cumsum(counts) <= slot
            sequence += tl.sum(is_before.to(tl.int32))
            within -= tl.sum(tl.where(is_before, counts, 0))
            passed += tl.sum(counts)
            if batch.q_bounds.data is not None:
                is_sound &= tl.min(some.has_sound_bounds.to(tl.int32)) > 0
        work = _work(batch, sequence, GROUP, ROWS)
    parts = tl.where(is_sound, _parts(work, part_keys, SPLIT), 1)
    tile = tl.where(is_sound, work.tiles - 1 - within // parts, slot)  # the last, and longest, comes first
    return Task(sequence, tile, within % parts, parts, is_sound)


@triton.jit
def steps_over(own: tl.tuple, unmasked: tl.tuple, SIZE: tl.constexpr) -> Any:
    """The Steps of SIZE that cover the range `own`. Those inside the range `unmasked`, if there is one, are plain."""
    steps = tl.cdiv(own.stop - own.start, SIZE)
    plain_from = 0
    plain = 0
    if unmasked is not None:
        plain_from = tl.minimum(tl.cdiv(tl.maximum(unmasked.start - own.start, 0), SIZE), steps)
        plain = tl.maximum((tl.minimum(unmasked.stop, own.stop) - own.start) // SIZE - plain_from, 0)
    return Steps(plain_from, plain, steps - plain)


@triton.jit
def in_shorter_steps(steps: tl.tuple, own: tl.tuple, SIZE: tl.constexpr, SHORTER: tl.constexpr) -> Any:
    """The same Steps, of which those at the edges reach less far beyond `own`."""
    plain = steps.plain * (SIZE // SHORTER)
    return Steps(steps.plain_from * (SIZE // SHORTER), plain, tl.cdiv(own.stop - own.start, SHORTER) - plain)


@triton.jit
def edge_step(steps: tl.tuple, edge: tl.tensor) -> Any:
    """Which of all steps the `edge`-th edge is."""
    return tl.where(edge < steps.plain_from, edge, edge + steps.plain)


@triton.jit
def _span(bounds: tl.tuple, sequence: tl.tensor, sequences: tl.tensor, rows: tl.tensor, LEADING: tl.constexpr) -> Any:
    start = element(bounds, sequence - LEADING, (sequence >= LEADING) & (sequence <= sequences))
    stop = tl.where(sequence == sequences, rows, element(bounds, sequence - LEADING + 1, sequence < sequences))
    is_sound = (start >= 0) & (start <= stop) & (stop <= rows) & ((sequence > 0) | (start == 0))
    return Span(start.to(tl.int32), tl.where(is_sound, stop - start, 0).to(tl.int32), is_sound)


@triton.jit
def _work(batch: tl.tuple, index: tl.tensor, GROUP: tl.constexpr, ROWS: tl.constexpr) -> Any:
    sequence = describe(batch, index)
    tiles = tl.cdiv(sequence.q_len * GROUP, ROWS)
    mask = Mask(sequence.q_len, sequence.k_len, batch.window)
    return Work(tiles, most_keys(mask), sequence.has_sound_bounds)


@triton.jit
def _parts(work: tl.tuple, part_keys: tl.tensor, SPLIT: tl.constexpr) -> Any:
    return tl.maximum(work.keys - 1, 0) // part_keys + 1 if SPLIT else 1


@triton.jit
def _part_keys(all_keys: tl.tensor, spare_slots: tl.tensor) -> Any:
    return tl.minimum(tl.maximum(tl.cdiv(all_keys, spare_slots), FEWEST_KEYS), UNSPLIT).to(tl.int32)
