"""The values that `locate_tokens` and `kv_cache_append` refuse on the CPU, and those that a GPU reports later.

The CPU's checks go through lists, one sequence at a time. For a decode step that is quicker than torch's calls.
"""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from opreg.core.errors import InvalidInputError
from opreg.core.validation import need
from opreg_reference.append import slots_of
from opreg_reference.locate import count_rows, locate_tokens


def check_located(
    block_table: Tensor, kv_lens: Tensor, cu_seqlens_q: Tensor | None, num_tokens: int | None, block_size: int
) -> None:
    """Each new token of a sequence that has keys must get a slot."""
    lengths, rows = kv_lens.tolist(), count_rows(kv_lens, num_tokens)
    counts = [1] * len(lengths) if cu_seqlens_q is None else _counts("cu_seqlens_q", cu_seqlens_q)
    need(rows >= sum(counts), "num_tokens", rows, "at least the batch's {} new tokens", sum(counts))
    for sequence, (length, count) in enumerate(zip(lengths, counts, strict=True)):
        if length and length < count:
            need(False, f"kv_lens[{sequence}]", length, f"0, or at least its {count} new tokens")
    spans = [
        range(length - count, length) if length else range(0) for length, count in zip(lengths, counts, strict=True)
    ]
    for sequence, position, block in _blocks(block_table, spans, block_size):
        if block < 0:
            raise InvalidInputError(
                f"sequence {sequence} has no block for position {position}, in blocks of {block_size}"
            )


def lost_in_locating(
    block_table: Tensor, kv_lens: Tensor, cu_seqlens_q: Tensor | None, num_tokens: int | None, block_size: int
) -> Tensor:
    slots = locate_tokens(block_table, kv_lens, cu_seqlens_q, num_tokens, block_size)[1]
    bounds = torch.arange(len(kv_lens) + 1, device=kv_lens.device) if cu_seqlens_q is None else cu_seqlens_q
    due = (bounds.diff() * (kv_lens != 0)).sum()
    return _are_unsound(bounds, len(slots)) | (due != (slots >= 0).sum())


def check_appended(
    key: Tensor,
    key_cache: Tensor,
    cache_seqlens: Tensor,
    block_table: Tensor | None,
    query: Tensor | None,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    rotary_cos: Tensor | None,
    rotary_seqlens: Tensor | None,
    queries_advance: bool,
    **_: Any,
) -> None:
    (blocks, block_size), starts = key_cache.shape[:2], cache_seqlens.tolist()
    new = _rows_of_each("cu_seqlens_k", cu_seqlens_k, key)
    queries = [] if query is None else _rows_of_each("cu_seqlens_q", cu_seqlens_q, query)
    spans = [range(start, start + count) for start, count in zip(starts, new, strict=True)]
    room = block_size * (1 if block_table is None else block_table.shape[1])
    _need_below("cache_seqlens plus a token's index", spans, room, f"a sequence has room for {room} keys")
    if block_table is not None:
        used = (range(block, block + 1) for _, _, block in _blocks(block_table, spans, block_size))
        _need_below("block_table", used, blocks, f"the cache has {blocks} blocks")
    if rotary_cos is not None:
        name, starts = (
            ("cache_seqlens", starts) if rotary_seqlens is None else ("rotary_seqlens", rotary_seqlens.tolist())
        )
        for counts in (new, queries if queries_advance else [min(count, 1) for count in queries]):
            spans = [range(start, start + count) for start, count in zip(starts, counts, strict=False)]
            _need_below(
                f"{name} plus a token's index", spans, len(rotary_cos), f"rotary_cos has {len(rotary_cos)} rows"
            )


def lost_in_appending(
    key: Tensor,
    key_cache: Tensor,
    cache_seqlens: Tensor,
    block_table: Tensor | None,
    cu_seqlens_k: Tensor | None,
    **_: Any,
) -> Tensor:
    """A negative block marks a graph's padding, as a negative slot does, and so loses nothing."""
    slots = slots_of(key, key_cache, cache_seqlens, block_table, cu_seqlens_k)
    is_lost = (slots >= key_cache.shape[0] * key_cache.shape[1]).any()
    return is_lost if cu_seqlens_k is None else is_lost | _are_unsound(cu_seqlens_k, len(key))


def _counts(name: str, bounds: Tensor) -> list[int]:
    ends = bounds.tolist()
    if ends[0] != 0 or ends != sorted(ends):
        raise InvalidInputError(f"{name} must rise from 0")
    return [end - begin for begin, end in pairwise(ends)]


def _rows_of_each(name: str, bounds: Tensor | None, rows: Tensor) -> list[int]:
    if bounds is None:
        return [rows.shape[1]] * rows.shape[0]
    if sum(counts := _counts(name, bounds)) > len(rows):
        raise InvalidInputError(f"{name} holds {sum(counts)}, but must be at most {len(rows)}, the number of rows")
    return counts


def _blocks(table: Tensor, spans: list[range], block_size: int) -> Iterator[tuple[int, int, int]]:
    """For each block that a span of positions touches: its sequence, the first such position, and the block or -1."""
    entries = table.numpy(force=True)
    for sequence, span in enumerate(spans):
        for column in range(span[0] // block_size, span[-1] // block_size + 1) if span else ():
            block = int(entries[sequence, column]) if column < entries.shape[1] else -1
            yield sequence, max(span[0], column * block_size), block


def _need_below(name: str, spans: Iterable[range], limit: int, why: str) -> None:
    for span in spans:
        if span and (span[0] < 0 or span[-1] >= limit):
            wrong = span[0] if span[0] < 0 else span[-1]
            raise InvalidInputError(f"{name} holds {wrong}, but must be from 0 to {limit - 1}: {why}")


def _are_unsound(bounds: Tensor, rows: int) -> Tensor:
    return (bounds[0] != 0) | (bounds[1:] < bounds[:-1]).any() | (bounds[-1] > rows)
