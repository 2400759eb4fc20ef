"""Turning ranges of keys into calls of `attention`, which knows only sequences, causality and a window.

From one query to the next, a range usually grows at its end, stays, or shrinks at its start. A run of queries of one
kind is a sequence to `attention`: a causal one, one with no mask, or a causal one read backwards. A causal mask with
padding is one call, and so are packed sequences. At worst each query is a sequence with its own copy of its keys.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from opreg.engines.transformers.masks import LazyMask
from opreg.engines.transformers.ranges import KeyRanges

KEYS_AT_ONCE = 2**16  # a call gathers about this many keys, or as many as the layer has

Index = tuple[slice, slice] | tuple[Tensor, ...]  # of (sequence, token)


@dataclass(frozen=True)
class Part:
    """One call: `result[queries] = attention(query[queries], key[keys], value[keys], **options)`."""

    queries: Index
    keys: Index
    options: dict[str, Any]


@dataclass(frozen=True)
class Plan:
    """What every layer does for one mask. A query that is in no part and is not blind gets 0."""

    parts: list[Part]
    blind: list[tuple[int, Tensor]]  # a sequence, and its queries that see no key
    is_whole: bool  # the only part has all the queries, in their own shape


def plan_unpadded(mask: LazyMask) -> Plan | None:
    """The plan for a causal band with no padding, from integers alone. Most decode steps take this path."""
    queries, keys = mask.shape[2:]
    first = int(mask.arguments["q_offset"]) - int(mask.arguments["kv_offset"])
    end = first + queries
    if mask.band.after or first < 0 or end > keys:
        return None
    start = max(0, first - mask.band.before)
    window = mask.band.before + 1
    options = {"causal": queries > 1, "window": window if window < end - start else None}
    return Plan([Part((slice(None), slice(None)), (slice(None), slice(start, end)), options)], [], is_whole=True)


def plan_ranges(ranges: KeyRanges, device: torch.device) -> Plan:
    batch = len(ranges.is_key)
    # From here on, the keys of all sequences are numbered in one row, without the padding.
    keys = ranges.is_key.nonzero()
    keys_before = pad(ranges.is_key.flatten().cumsum(0), (1, 0))
    row = torch.arange(batch, device="cpu")[:, None] * ranges.is_key.shape[1]
    start = keys_before[row + ranges.start]
    end = keys_before[row + ranges.end]
    sees_keys = start < end
    queries, start, end = sees_keys.nonzero(), start[sees_keys], end[sees_keys]

    same_end = end.diff(prepend=end.new_full((1,), -1)) == 0
    start_step = start.diff(prepend=start[:1])
    stays = same_end & (start_step == 0)
    shrinks = same_end & (start_step == 1)
    grows = ~(stays | shrinks)
    if (stays | stays.roll(-1)).all() or sees_keys.shape[1] == 1:  # nothing is causal, so one call is enough
        stays = torch.ones_like(stays)
        grows = shrinks = ~stays

    parts: list[Part] = []
    for chosen, causal in ((stays, False), (grows, True)):
        if chosen.any():
            parts += _parts(queries[chosen], keys, start[chosen], end[chosen], causal, batch, device)
    if shrinks.any():
        mirrored_start = len(keys) - end[shrinks].flip(0)
        mirrored_end = len(keys) - start[shrinks].flip(0)
        parts += _parts(queries[shrinks].flip(0), keys.flip(0), mirrored_start, mirrored_end, True, batch, device)

    with_blind = ranges.is_blind.any(dim=1).nonzero()[:, 0].tolist()
    blind = [(sequence, ranges.is_blind[sequence].nonzero()[:, 0].to(device)) for sequence in with_blind]
    is_whole = len(parts) == 1 and isinstance(parts[0].queries[0], slice) and bool(sees_keys.all())
    return Plan(parts, blind, is_whole)


def _parts(
    queries: Tensor, keys: Tensor, start: Tensor, end: Tensor, causal: bool, batch: int, device: torch.device
) -> Iterator[Part]:
    """Calls in which `queries[n]` sees `keys[start[n]:end[n]]`. Both hold (sequence, token) pairs."""
    window = int((end - start).max())
    if causal:
        continues = (end[1:] == end[:-1] + 1) & (start[1:] == torch.maximum(start[:-1], end[1:] - window))
    else:
        continues = (end[1:] == end[:-1]) & (start[1:] == start[:-1])
    first = pad(~continues, (1, 0), value=True).nonzero()[:, 0]
    q_lens = first.diff(append=first.new_tensor([len(queries)]))
    kv_lens = end[first + q_lens - 1] - start[first]
    options = {"causal": causal, "window": window if window < kv_lens.max() else None}

    call_of_run = (kv_lens.cumsum(0) - 1) // max(len(keys), KEYS_AT_ONCE)
    runs_in_call = call_of_run.unique_consecutive(return_counts=True)[1].tolist()
    for firsts, q_len, kv_len in zip(*(x.split(runs_in_call) for x in (first, q_lens, kv_lens)), strict=True):
        own_queries = queries[_concatenated_ranges(firsts, q_len)]
        own_keys = keys[_concatenated_ranges(start[firsts], kv_len)]
        query_slice = _shared_slice(own_queries, q_len, batch)
        key_slice = query_slice and _shared_slice(own_keys, kv_len, batch)
        if query_slice and key_slice:
            yield Part((slice(None), query_slice), (slice(None), key_slice), options)
            continue
        lengths = {
            "cu_seqlens_q": pad(q_len.cumsum(0), (1, 0)).to(device),
            "cu_seqlens_k": pad(kv_len.cumsum(0), (1, 0)).to(device),
        }
        yield Part(
            tuple(own_queries.T.contiguous().to(device)), tuple(own_keys.T.contiguous().to(device)), options | lengths
        )


def _concatenated_ranges(starts: Tensor, lengths: Tensor) -> Tensor:
    shifts = (starts - (lengths.cumsum(0) - lengths)).repeat_interleave(lengths)
    return shifts + torch.arange(len(shifts), device="cpu")


def _shared_slice(pairs: Tensor, lengths: Tensor, batch: int) -> slice | None:
    """The slice of tokens that the runs are, if each sequence has one run and all are alike. It needs no gather."""
    if len(lengths) != batch or (lengths != lengths[0]).any():
        return None
    first = int(pairs[0, 1])
    end = first + int(lengths[0])
    grid = torch.cartesian_prod(torch.arange(batch, device="cpu"), torch.arange(first, end, device="cpu"))
    return slice(first, end) if torch.equal(pairs, grid) else None
