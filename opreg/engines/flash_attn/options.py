"""FlashAttention's options, in the terms of `attention` and `paged_attention`.

Most become keywords. A window that looks ahead, chunks, left padding, unused keys and slopes for each sequence need a
`key_range`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import index
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from opreg.core.dtypes import INDICES
from opreg.core.errors import InvalidInputError
from opreg.core.validation import FLOAT32

FAR = 2**40  # further than any key
TINY, LARGEST = FLOAT32.tiny, FLOAT32.max

Options = dict[str, Any]


def translate(
    softmax_scale: float | None, causal: bool, window_size: Sequence[int], softcap: float, alibi_slopes: Tensor | None
) -> tuple[Options, bool]:
    """The operator's keywords, and whether they say it all. If not, the call goes through `attend_in_ranges`."""
    try:  # like flash_attn's binding, take NumPy's numbers too
        left, right = window_size
        left, right, cap = index(left), index(right), float(softcap)
        scale = None if softmax_scale is None else float(softmax_scale)
    except (TypeError, ValueError):
        given = f"softmax_scale={softmax_scale!r}, softcap={softcap!r} and window_size={window_size!r}"
        raise InvalidInputError(f"{given} must be a number or None, a number, and two ints") from None
    if not (cap <= 0 or TINY <= cap <= LARGEST) or not (scale is None or abs(scale) <= LARGEST):
        raise InvalidInputError(f"softmax_scale={scale} and softcap={cap} must lie within the range of float32")
    if alibi_slopes is not None and alibi_slopes.requires_grad:  # they get no gradient in flash_attn either
        alibi_slopes = alibi_slopes.detach()
    is_causal = True if causal else right == 0
    options = {
        "scale": scale,
        "soft_cap": cap if cap > 0 else None,
        "causal": is_causal,
        "window": left + 1 if is_causal and left >= 0 else None,
        "alibi_slopes": alibi_slopes,
    }
    return options, (is_causal or (left < 0 and right < 0)) and (alibi_slopes is None or alibi_slopes.dim() != 2)


def no_dropout(dropout_p: float) -> InvalidInputError:
    return InvalidInputError(f"opreg's attention has no dropout, so dropout_p must be 0, not {dropout_p}")


def heads_first(lse: Tensor) -> Tensor:
    """FlashAttention-2's lse: `[..., nheads, tokens]`, with `inf` where no key is seen."""
    return lse.masked_fill(lse == -torch.inf, torch.inf).transpose(-1, -2).contiguous()


def need_indices(name: str, given: object, q: Tensor, length: int | None = None) -> None:
    if not (isinstance(given, Tensor) and given.dtype in INDICES and given.device == q.device):
        came = f"{given.dtype} on {given.device}" if isinstance(given, Tensor) else f"a {type(given).__name__}"
        raise InvalidInputError(f"{name} is {came}, but must be an int32 or int64 tensor on {q.device}")
    if length is not None and given.shape != (length,):
        raise bad_shape(name, given, f"{length}")


def count_sequences(q: Tensor, bounds: Tensor | None) -> int:
    return q.shape[0] if bounds is None else bounds.numel() - 1


def one_for_each(length: int, q: Tensor, bounds: Tensor | None) -> Tensor:
    return torch.full((count_sequences(q, bounds),), length, device=q.device)


def bad_shape(name: str, tensor: Tensor, shape: str) -> InvalidInputError:
    return InvalidInputError(f"{name} is of shape {list(tensor.shape)}, but must be of shape [{shape}]")


@dataclass(frozen=True)
class Queries:
    """Where each query stands. The tensors have the shape of the query's tokens."""

    sequences: int
    sequence: Tensor
    position: Tensor  # among its sequence's keys; the last query stands at the last key
    keys: Tensor | None = None  # how many of its sequence's keys it may see, if not all

    @classmethod
    def batched(cls, query: Tensor, keys: int) -> "Queries":
        batch, tokens = query.shape[:2]
        sequence = torch.arange(batch, device=query.device)[:, None]
        position = torch.arange(keys - tokens, keys, device=query.device)
        return cls(batch, sequence.expand(batch, tokens), position.expand(batch, tokens))

    @classmethod
    def packed(cls, query: Tensor, cu_seqlens_q: Tensor, kv_lens: Tensor) -> "Queries":
        ends = cu_seqlens_q[1:].contiguous()
        if kv_lens.dim() != 1 or ends.shape != kv_lens.shape:
            raise bad_shape("cu_seqlens_q", cu_seqlens_q, f"{kv_lens.numel() + 1}")
        row = torch.arange(query.shape[0], device=query.device)
        sequence = torch.searchsorted(ends, row, right=True)
        return cls(ends.shape[0], sequence, row + pad(kv_lens - ends, (0, 1))[sequence])  # rows may follow the last end

    @classmethod
    def of_used(cls, query: Tensor, cu_seqlens_q: Tensor, used_q: Tensor, used_k: Tensor) -> "Queries":
        """Only the first rows and keys of each sequence count. The last such query stands at the last such key."""
        row = torch.arange(query.shape[0], device=query.device)
        sequence = torch.searchsorted(cu_seqlens_q[1:].contiguous(), row, right=True)
        end, keys = (pad(each, (0, 1))[sequence] for each in (cu_seqlens_q[:-1] + used_q, used_k))
        return cls(used_q.shape[0], sequence, row - end + keys, keys * (row < end))


def attend_in_ranges(
    attend: Callable[..., Any],
    options: Options,
    queries: Queries,
    window_size: Sequence[int],
    leftpad: Tensor | None = None,
    chunk: int = 0,
) -> tuple[Tensor, Tensor]:
    """The output and the lse of `attend`, which is an operator with its tensors bound."""
    left, right = (FAR if side < 0 else min(side, FAR) for side in window_size)
    start, end = queries.position - left, queries.position + (1 if options["causal"] else right + 1)
    first = None if leftpad is None else pad(leftpad, (0, 1))[queries.sequence]
    if first is not None:
        start = torch.maximum(start, first)
    if chunk:  # they count from the first key that is no padding
        chunk_start = queries.position - (queries.position if first is None else queries.position - first) % chunk
        start, end = torch.maximum(start, chunk_start), torch.minimum(end, chunk_start + chunk)
    if queries.keys is not None:  # the operator would stand the last query at the last key, used or not
        end, options = torch.minimum(end, queries.keys), options | {"causal": False, "window": None}
    key_range = torch.stack([start, end], dim=-1)
    slopes = options["alibi_slopes"]
    if slopes is None or slopes.dim() != 2:
        out, lse = attend(**options, key_range=key_range, return_lse=True)
        return out, lse

    # The operators take one slope for each head, so each sequence gets a call in which the others see no key.
    if slopes.shape[0] != queries.sequences or not queries.sequences:
        raise bad_shape("alibi_slopes", slopes, f"nheads] or [{queries.sequences}, nheads")
    for sequence, own_slopes in enumerate(slopes.unbind()):
        is_own = (queries.sequence == sequence)[..., None]
        own = attend(**(options | {"alibi_slopes": own_slopes}), key_range=key_range * is_own, return_lse=True)
        out, lse = (out + own[0], torch.maximum(lse, own[1])) if sequence else own
    return out, lse


def split_qkv(qkv: Tensor, num_heads_q: int | None) -> tuple[Tensor, ...]:
    """Three views `[batch, seqlen, heads, headdim]`. Unlike those of `unbind`, autograd lets them be written."""
    if qkv.ndim == 5 and qkv.shape[2] == 3:
        return qkv[:, :, 0], qkv[:, :, 1], qkv[:, :, 2]
    if qkv.ndim != 4 or num_heads_q is None or not 0 < num_heads_q < qkv.shape[2] or (qkv.shape[2] - num_heads_q) % 2:
        grouped = "batch, seqlen, num_heads_q + 2 * nheads_k, headdim"
        raise bad_shape(f"qkv (num_heads_q={num_heads_q})", qkv, f"batch, seqlen, 3, nheads, headdim] or [{grouped}")
    first_value = (qkv.shape[2] + num_heads_q) // 2
    return qkv[:, :, :num_heads_q], qkv[:, :, num_heads_q:first_value], qkv[:, :, first_value:]
