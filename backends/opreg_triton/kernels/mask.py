"""Which keys a query sees. The causal and window rule is written here, and nowhere else in the kernels."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from opreg_triton.kernels.common import INFINITY


class Mask(NamedTuple):
    """The rule for one sequence. Its queries and its keys are both counted from 0."""

    q_len: tl.tensor
    k_len: tl.tensor
    window: tl.tensor | None  # a causal query sees this many keys, up to its own position; None if not causal


class KeyRange(NamedTuple):
    """The keys from `start` up to, and without, `stop`. It is empty if `stop <= start`."""

    start: tl.tensor
    stop: tl.tensor


class TileRanges(NamedTuple):
    any_row: KeyRange  # keys outside it need not be loaded
    every_row: KeyRange  # keys inside it need not be masked


@triton.jit
def row_range(mask: tl.tuple, query: tl.tensor) -> Any:
    """The keys that a query sees. `query` is one index, or one for each row."""
    if mask.window is None:
        keys = KeyRange(query * 0, query * 0 + mask.k_len)
    else:
        position = mask.k_len - mask.q_len + query
        keys = KeyRange(tl.maximum(position - mask.window + 1, 0), position + 1)
    return keys


@triton.jit
def tile_ranges(mask: tl.tuple, first_query: tl.tensor, last_query: tl.tensor) -> Any:
    first = row_range(mask, first_query)
    last = row_range(mask, last_query)
    return TileRanges(KeyRange(first.start, tl.maximum(last.stop, 0)), KeyRange(last.start, first.stop))


@triton.jit
def sequence_range(mask: tl.tuple) -> Any:
    """The keys that some query of the sequence sees."""
    return KeyRange(row_range(mask, mask.q_len * 0).start, mask.k_len)


@triton.jit
def most_keys(mask: tl.tuple) -> Any:
    """An upper bound on the keys that one tile sees, by which the work is shared out."""
    return mask.k_len if mask.window is None else tl.minimum(mask.k_len - mask.q_len, mask.window) + mask.q_len


@triton.jit
def masked(scores: tl.tensor, first_key: tl.tensor, rows: tl.tuple) -> Any:
    """`scores` of the keys from `first_key` on, with -inf outside each row's KeyRange."""
    count = tl.maximum(rows.stop - rows.start, 0).to(tl.uint32)
    # Unsigned, so that one comparison tests both ends.
    offset = ((first_key - rows.start)[:, None] + tl.arange(0, scores.shape[1])[None, :]).to(tl.uint32)
    return tl.where(offset < count[:, None], scores, -INFINITY)
