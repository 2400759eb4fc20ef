"""A scheduler's lists as one array of int32, for `PagedBatch.from_lists`."""

import reprlib
from array import array
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from opreg.core.errors import InvalidInputError
from opreg.core.validation import need

NO_BLOCK = array("i", [-1])  # no kernel takes it for a block of the cache
ALIGNMENT = 4  # words, so that each part starts on a 16-byte boundary


class Step(NamedTuple):
    words: Tensor  # the block table, the lengths and the query bounds, each padded to ALIGNMENT
    sequences: int
    width: int
    has_bounds: bool
    max_q_len: int
    max_kv_len: int

    def unpack(self, words: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """The three parts of a copy of `words`."""
        count = self.sequences
        lengths_at = _aligned(count * self.width)
        bounds_at = lengths_at + _aligned(count)
        table = words[: count * self.width].view(count, self.width)
        return table, words[lengths_at : lengths_at + count], words[bounds_at:] if self.has_bounds else None


def pack(block_ids: Sequence[Sequence[int]], kv_lens: Sequence[int], q_lens: Sequence[int] | None) -> Step:
    keys = _integers("kv_lens", kv_lens)
    queries = None if q_lens is None else _integers("q_lens", q_lens)
    need(
        hasattr(block_ids, "__len__") and _is_ordered(block_ids),
        "block_ids",
        type(block_ids).__name__,
        "a list of lists",
    )
    for name, given in (("block_ids", block_ids), ("q_lens", keys if queries is None else queries)):
        need(len(given) == len(keys), name, f"of length {len(given)}", "of length {}, like kv_lens", len(keys))
    need(sum(queries or ()) < 2**31, "the sum of q_lens", "too large", "below 2**31")
    rows = [_integers(f"block_ids[{number}]", blocks, least=-1) for number, blocks in enumerate(block_ids)]
    width = max([1, *map(len, rows)])

    words = array("i")
    for row in rows:
        words += row + NO_BLOCK * (width - len(row))
    for part in (keys, array("i", accumulate(queries or (), initial=0))):
        words += NO_BLOCK * (_aligned(len(words)) - len(words)) + part
    hints = 1 if queries is None else max(queries, default=0), max(keys, default=0)
    return Step(torch.frombuffer(words, dtype=torch.int32), len(keys), width, queries is not None, *hints)


def _integers(name: str, values: Sequence[int], least: int = 0) -> "array[int]":
    try:
        integers = array("i", list(values))
        if _is_ordered(values) and min(integers, default=least) >= least:
            return integers
    except (TypeError, OverflowError):
        pass
    raise InvalidInputError(f"{name} is {reprlib.repr(values)}, but must be a list of ints from {least} to 2**31 - 1")


def _is_ordered(values: object) -> bool:
    """A dict would give its keys, and a set an order of its own."""
    return not isinstance(values, (dict, set, frozenset))


def _aligned(words: int) -> int:
    return -(-words // ALIGNMENT) * ALIGNMENT
