"""The values that `locate_tokens` and `kv_cache_append` refuse on the CPU, and those that a GPU reports later."""

from typing import Any

import torch
from torch import Tensor

from opreg.core.errors import InvalidInputError
from opreg.core.validation import need, need_range
from opreg_reference.append import positions_of, slots_of
from opreg_reference.locate import block_at, count_rows, locate_tokens


def check_located(
    block_table: Tensor, kv_lens: Tensor, cu_seqlens_q: Tensor | None, num_tokens: int | None, block_size: int
) -> None:
    """Each new token of a sequence that has keys must get a slot."""
    _need_rising("cu_seqlens_q", cu_seqlens_q)
    q_lens = torch.ones_like(kv_lens) if cu_seqlens_q is None else cu_seqlens_q.diff()
    tokens, num_tokens = int(q_lens.sum()), count_rows(kv_lens, num_tokens)
    need(num_tokens >= tokens, "num_tokens", num_tokens, "at least the batch's {} new tokens", tokens)
    for short in ((kv_lens < q_lens) & (kv_lens != 0)).nonzero()[:1, 0].tolist():
        need(False, f"kv_lens[{short}]", int(kv_lens[short]), f"0, or at least its {int(q_lens[short])} new tokens")
    positions, slots = locate_tokens(block_table, kv_lens, cu_seqlens_q, tokens, block_size)
    sequence = torch.repeat_interleave(q_lens)
    for token in ((slots < 0) & (kv_lens[sequence] != 0)).nonzero()[:1, 0].tolist():
        where = f"position {int(positions[token])}, in blocks of {block_size}"
        raise InvalidInputError(f"sequence {int(sequence[token])} has no block for {where}")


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
    for name, bounds, rows in (("cu_seqlens_q", cu_seqlens_q, query), ("cu_seqlens_k", cu_seqlens_k, key)):
        if bounds is not None and rows is not None:
            _need_rising(name, bounds)
            need_range(name, bounds[-1:], 0, len(rows), f"there are {len(rows)} rows")
    blocks, block_size = key_cache.shape[:2]
    room = block_size * (1 if block_table is None else block_table.shape[1])
    sequence, position = _real_rows(key, cu_seqlens_k, cache_seqlens, True)
    need_range("cache_seqlens plus a token's index", position, 0, room - 1, f"a sequence has room for {room} keys")
    if block_table is not None:
        used = block_at(block_table, sequence, position, block_size, missing=-1)
        need_range("block_table", used, 0, blocks - 1, f"the cache has {blocks} blocks")
    if rotary_cos is None:
        return
    name, starts = ("cache_seqlens", cache_seqlens) if rotary_seqlens is None else ("rotary_seqlens", rotary_seqlens)
    for rows, bounds, advances in ((key, cu_seqlens_k, True), (query, cu_seqlens_q, queries_advance)):
        if rows is not None:
            position, count = _real_rows(rows, bounds, starts, advances)[1], len(rotary_cos)
            need_range(f"{name} plus a token's index", position, 0, count - 1, f"rotary_cos has {count} rows")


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


def _real_rows(rows: Tensor, bounds: Tensor | None, starts: Tensor, advances: bool) -> tuple[Tensor, Tensor]:
    """The sequences and positions of the rows within sound bounds."""
    sequence, position, _ = positions_of(rows, bounds, starts, advances)
    return (sequence, position) if bounds is None else (sequence[: int(bounds[-1])], position[: int(bounds[-1])])


def _need_rising(name: str, bounds: Tensor | None) -> None:
    if bounds is not None and (bounds[0] != 0 or (bounds[1:] < bounds[:-1]).any()):
        raise InvalidInputError(f"{name} must rise from 0")


def _are_unsound(bounds: Tensor, rows: int) -> Tensor:
    return (bounds[0] != 0) | (bounds[1:] < bounds[:-1]).any() | (bounds[-1] > rows)
