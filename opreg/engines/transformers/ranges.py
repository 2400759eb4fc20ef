"""Reading a mask as one range of keys for each query, or finding that it is more than that."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import masking_utils

from opreg.engines.transformers.refusal import is_readable

HIDDEN = -1e4  # the weakest value with which models hide a key; anything between it and 0 is a bias
SWALLOWED = 32  # a mask's value swallows the scores if the floats around it are this far apart
ELEMENTS_AT_ONCE = 2**24  # of a mask, which bounds the memory that reading it takes


@dataclass(frozen=True)
class KeyRanges:
    """Query i of sequence b sees the keys from `start[b, i]` up to `end[b, i]`, counting only those in `is_key`."""

    is_key: Tensor | None  # [B, keys]; None if all are
    start: Tensor  # [B, queries]
    end: Tensor  # [B, queries]
    is_fully_masked: (
        Tensor | None
    )  # [B, queries]: sees no key, yet eager gives it weights, as the mask's values are finite
    is_padding: Tensor | None = None  # [B, queries], where a causal mask was made from a 2-D one that says so
    faults: dict[str, Tensor] = field(default_factory=dict)  # by cause, the queries of which the ranges are not true


def keys_before(is_key: Tensor, index: Tensor) -> Tensor:
    """For indices [B, n] into the keys, how many of `is_key` lie before each."""
    return pad(is_key.cumsum(dim=1), (1, 0)).gather(1, index)


def read_band(before: int, after: int, arguments: dict[str, Any]) -> KeyRanges:
    """A query at position p sees the keys from p - before to p + after. `arguments` are those of `eager_mask`."""
    batch, queries, keys = arguments["batch_size"], arguments["q_length"], arguments["kv_length"]
    q_offset, kv_offset, padding = arguments["q_offset"], arguments["kv_offset"], arguments["attention_mask"]
    position = (torch.arange(queries, device=arguments["device"]) + q_offset).expand(batch, queries)
    start = (position - (kv_offset + before)).clamp(0, keys)
    end = (position - (kv_offset - after - 1)).clamp(0, keys)
    if padding is None:
        return KeyRanges(None, start, end, start == end)

    # transformers hides the keys past the end of the padding mask, but does not call those tokens padding.
    known = padding.shape[1]
    is_key = pad(padding, (0, 1))[:, (torch.arange(keys, device=padding.device) + kv_offset).clamp(max=known)]
    is_padding = None if after else pad(~padding, (0, 1)).gather(1, position.clamp(max=known))
    start, end = keys_before(is_key, torch.cat([start, end], dim=1)).unflatten(1, (2, queries)).unbind(1)
    return KeyRanges(is_key, start, end, start == end, is_padding)


def read_function(arguments: dict[str, Any]) -> KeyRanges:
    """Any mask function, evaluated a few rows at a time. `arguments` are those of `eager_mask`."""
    never_none: dict[str, Any] = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}

    def pieces() -> Iterator[Tensor]:
        queries, step = arguments["q_length"], _rows_at_once(arguments["batch_size"], arguments["kv_length"])
        for first in range(0, queries, step):
            rows = {"q_length": min(step, queries - first), "q_offset": arguments["q_offset"] + first}
            sees = masking_utils.sdpa_mask(**arguments | rows | never_none)
            assert sees is not None
            yield sees[:, 0]

    return _read_rows(pieces(), false_is_finite=True)


def read_dense(mask: Tensor) -> KeyRanges:
    """`mask` is [B, queries, keys]: additive, or true where a key is seen."""
    pieces = mask.split(_rows_at_once(len(mask), mask.shape[2]), dim=1) if is_readable(mask) else [mask]
    return _read_rows(pieces, false_is_finite=False)


def _rows_at_once(batch: int, keys: int) -> int:
    return max(1, ELEMENTS_AT_ONCE // (batch * keys))


def _read_rows(pieces: Iterable[Tensor], false_is_finite: bool) -> KeyRanges:
    is_key, summaries = None, []
    for rows in pieces:
        sees = rows if rows.dtype == torch.bool else rows == 0
        is_key = sees.any(dim=1) if is_key is None else is_key | sees.any(dim=1)
        summaries.append(_summarize(rows, sees, false_is_finite))
    assert is_key is not None
    first, last, count, has_bias, is_finite, is_uneven = torch.cat(summaries, dim=2)
    start = keys_before(is_key, first)
    is_fully_masked = (count == 0) & is_finite.bool()
    has_gap = (count > 0) & (keys_before(is_key, last + 1) != start + count)
    faults = {
        "bias, and this mask adds one to the scores": has_bias.bool(),
        "arbitrary mask, and in this one a query skips keys that others see": has_gap,
    }
    if not is_readable(is_fully_masked):
        cause = "traced form for a query that sees no key, unless its whole row holds the dtype's lowest value"
        faults[cause] = is_fully_masked & is_uneven.bool()
    return KeyRanges(is_key, start, start + count, is_fully_masked, faults=faults)


def _summarize(rows: Tensor, sees: Tensor, false_is_finite: bool) -> Tensor:
    """[6, B, queries]: a row's first key, last key and count of keys, and three flags.

    They say whether it has a bias, whether it has a finite value, and whether it could weigh hidden keys unevenly.
    """
    first = sees.to(torch.uint8).argmax(dim=2)
    last = sees.shape[2] - 1 - sees.flip(2).to(torch.uint8).argmax(dim=2)
    if rows.dtype == torch.bool:
        has_bias = is_uneven = torch.zeros_like(first)
        is_finite = torch.full_like(first, false_is_finite)
    else:
        has_bias = ~(sees | (rows <= HIDDEN)).all(dim=2)
        highest = rows.amax(dim=2)
        is_finite = highest.isfinite()
        spacing = -highest * torch.finfo(torch.result_type(rows, 1.0)).eps
        is_uneven = (highest != rows.amin(dim=2)) | (spacing < SWALLOWED)
    return torch.stack([first, last, sees.sum(dim=2), has_bias, is_finite, is_uneven])
