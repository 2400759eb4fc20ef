"""Reading an attention mask as padding, causality and a window, or finding that it is none of these."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from opreg.core.errors import InvalidInputError

_known: WeakIdKeyDictionary = WeakIdKeyDictionary()  # a model's layers share their masks


@dataclass(frozen=True)
class Packing:
    """The queries and keys that take part: (sequence, token) indices [2, N], or a slice that all sequences share."""

    queries: Tensor | slice
    keys: Tensor | slice
    options: dict[str, Any]

    @classmethod
    def of(cls, mask: Tensor, batch: int, queries: int, keys: int) -> "Packing":
        """`mask` is [B, 1, queries, keys]: true, or 0, where a key is seen."""

        def read() -> "Packing":
            return cls._read(_as_boolean(mask)[:, 0, :, :keys].expand(batch, queries, keys))

        if mask.is_inference():  # it has no version, so a change in place would go unnoticed
            return read()
        state = mask._version, batch, queries, keys, torch.is_inference_mode_enabled()
        if mask not in _known or _known[mask][0] != state:
            _known[mask] = state, read()
        packing: Packing = _known[mask][1]
        return packing

    @classmethod
    def _read(cls, sees: Tensor) -> "Packing":
        is_key = sees.any(dim=1)
        if torch.equal(sees, is_key[:, None].expand_as(sees)):
            return cls._compact(torch.ones_like(sees[:, :, 0]), is_key, causal=False, window=None)
        # A query's own key is the last that any query sees. Where that is padding, so is the query.
        at = torch.arange(sees.shape[1], device=sees.device)
        first = sees.view(torch.uint8).argmax(dim=2)
        last = sees.shape[2] - 1 - sees.flip(2).view(torch.uint8).argmax(dim=2)
        own = at + (last - at)[sees.any(dim=2)].max()
        is_query = is_key[:, own.clamp(0, sees.shape[2] - 1)] & (own >= 0) & (own < sees.shape[2])
        rank = is_key.cumsum(dim=1)
        position = rank[:, own.clamp(0, sees.shape[2] - 1)]
        window = int((position - rank.gather(1, first))[is_query].max()) + 1
        expected = (
            is_key[:, None] & (rank[:, None] <= position[..., None]) & (rank[:, None] > position[..., None] - window)
        )
        if ((expected != sees).any(dim=2) & is_query).any() or (~is_query & (own >= sees.shape[2])).any():
            raise InvalidInputError(
                "opreg's attention has no arbitrary mask, and this one is more than padding, causality and a "
                "sliding window; use attn_implementation='eager' for it"
            )
        return cls._compact(is_query, is_key, causal=True, window=window if window < position.max() else None)

    @classmethod
    def _compact(cls, is_query: Tensor, is_key: Tensor, **options: Any) -> "Packing":
        if (queries := _run(is_query)) and (keys := _run(is_key)):
            return cls(queries, keys, options)
        bounds = (torch.nn.functional.pad(mask.sum(dim=1).cumsum(0), (1, 0)) for mask in (is_query, is_key))
        lengths = dict(zip(("cu_seqlens_q", "cu_seqlens_k"), bounds, strict=True))
        return cls(is_query.nonzero().T, is_key.nonzero().T, options | lengths)

    def attend(
        self, attention: Callable[..., Any], query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]
    ) -> Tensor:
        """query, key, value: [B, T, H, D]. A padding query's result is 0."""
        rows, keys = (
            (slice(None), part) if isinstance(part, slice) else tuple(part) for part in (self.queries, self.keys)
        )
        result: Tensor = attention(query[rows], key[keys], value[keys], **options, **self.options)
        if result.shape[:-1] == query.shape[:-1]:
            return result
        whole = result.new_zeros(*query.shape[:-1], value.shape[-1])
        whole[rows] = result
        return whole


def _as_boolean(mask: Tensor) -> Tensor:
    if mask.dim() != 4 or mask.shape[1] != 1:
        raise InvalidInputError(
            f"opreg's attention needs one mask for all heads, [B, 1, T, keys], not {list(mask.shape)}"
        )
    if not mask.is_floating_point():
        return mask.bool()
    if ((mask != 0) & (mask > -1e4)).any():
        raise InvalidInputError("opreg's attention has no bias, and this mask adds one to the scores")
    return mask == 0


def _run(mask: Tensor) -> slice | None:
    """The one run of true that every row of `mask` is, if there is such."""
    at = mask[0].nonzero()[:, 0].tolist()
    is_run = at and at[-1] - at[0] + 1 == len(at) and bool((mask == mask[0]).all())
    return slice(at[0], at[-1] + 1) if is_run else None
