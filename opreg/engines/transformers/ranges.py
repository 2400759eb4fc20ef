"""Reading a mask as one range of keys for each query, or finding that it is more than that."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.utils.import_utils import is_tracing

from opreg.core.errors import InvalidInputError
from opreg.engines.transformers.masks import LazyMask

HIDDEN = -1e4  # the weakest value with which models hide a key; anything between it and 0 is a bias
ELEMENTS_AT_ONCE = 2**24  # of a dense mask, which bounds the memory that reading it takes


@dataclass(frozen=True)
class KeyRanges:
    """Query i of sequence b sees key j if `is_key[b, j]` and `start[b, i] <= j < end[b, i]`. All lie on the CPU."""

    is_key: Tensor  # [B, keys]
    start: Tensor  # [B, queries]
    end: Tensor  # [B, queries]
    is_blind: Tensor  # [B, queries]: sees no key, yet eager's softmax gives it weights, as the mask's values are finite


def refusal(what: str) -> InvalidInputError:
    return InvalidInputError(f"opreg's attention has no {what}; use attn_implementation='eager' for that")


def read_padding(mask: LazyMask) -> Tensor | None:
    """Which of the positions up to the last key hold a token, [B, positions] on the CPU. None if all do."""
    padding: Tensor | None = mask.arguments["attention_mask"]
    if padding is None:
        return None
    _check_readable(padding)
    padding = padding.cpu()
    covers_keys = padding.shape[1] >= mask.arguments["kv_offset"] + mask.shape[3]
    return None if covers_keys and padding.all() else padding


def read_band(mask: LazyMask, padding: Tensor | None, unread: int) -> KeyRanges:
    """The ranges of a mask that is known by its rule. Padding among the first `unread` queries gets no keys."""
    batch, _, queries, keys = mask.shape
    q_offset = int(mask.arguments["q_offset"])
    kv_offset = int(mask.arguments["kv_offset"])
    own_key = torch.arange(queries, device="cpu").expand(batch, -1) + (q_offset - kv_offset)
    start = (own_key - mask.band.before).clamp(0, keys)
    end = (own_key + mask.band.after + 1).clamp(0, keys)
    if padding is None:
        return KeyRanges(torch.ones(batch, keys, dtype=torch.bool, device="cpu"), start, end, start == end)

    # transformers hides the keys past the end of the padding mask, but does not call those tokens padding.
    is_key = _columns(padding, kv_offset, keys, beyond=False)
    is_needed = _columns(padding, q_offset, queries, beyond=True)
    is_needed[:, unread:] = True
    keys_before = pad(is_key.cumsum(dim=1), (1, 0))
    sees_nothing = keys_before.gather(1, start) == keys_before.gather(1, end)
    return KeyRanges(is_key, start, end.where(is_needed, start), sees_nothing & is_needed)


def read_dense(mask: Tensor) -> KeyRanges:
    """`mask` is [B, queries, keys]: additive, or true where a key is seen."""
    _check_readable(mask)
    batch, _, keys = mask.shape
    is_key = torch.zeros(batch, keys, dtype=torch.bool, device=mask.device)
    summaries = []
    for rows in mask.split(max(1, ELEMENTS_AT_ONCE // (batch * keys)), dim=1):
        sees = rows if rows.dtype == torch.bool else rows == 0
        is_key |= sees.any(dim=1)
        summaries.append(_summarize(rows, sees))
    start, end, count, has_bias, is_finite = torch.cat(summaries, dim=2).cpu()
    is_key = is_key.cpu()

    if has_bias.any():
        raise refusal("bias, and this mask adds one to the scores")
    end = end.where(count > 0, start)
    keys_before = pad(is_key.cumsum(dim=1), (1, 0))
    has_hole = keys_before.gather(1, end) - keys_before.gather(1, start) != count
    if has_hole.any():
        sequence, query = has_hole.nonzero()[0].tolist()
        raise refusal(
            f"arbitrary mask, and in this one query {query} of sequence {sequence} skips keys that others see"
        )
    return KeyRanges(is_key, start, end, (count == 0) & is_finite.bool())


def _summarize(rows: Tensor, sees: Tensor) -> Tensor:
    """[5, B, queries]: the start, end and count of a row's keys, and whether it has a bias, and a finite value."""
    start = sees.to(torch.uint8).argmax(dim=2)
    end = sees.shape[2] - sees.flip(2).to(torch.uint8).argmax(dim=2)
    if rows.dtype == torch.bool:
        has_bias = is_finite = torch.zeros_like(start)
    else:
        has_bias = ~(sees | (rows <= HIDDEN)).all(dim=2)
        is_finite = rows.amax(dim=2).isfinite()
    return torch.stack([start, end, sees.sum(dim=2), has_bias, is_finite])


def _columns(padding: Tensor, first: int, count: int, *, beyond: bool) -> Tensor:
    present = padding[:, first : first + count]
    return pad(present, (0, count - present.shape[1]), value=beyond)


def _check_readable(mask: Tensor) -> None:
    if mask.is_meta or is_tracing(mask):
        raise InvalidInputError(
            "opreg reads the attention mask on the host, which a trace, an export or a CUDA graph cannot record; "
            "use attn_implementation='sdpa' for that"
        )
