"""Saying a `key_range` by packed sequences, for a config that allows only backends without that option.

From one query to the next, a range usually grows at its end or stays. A run of queries of one kind is a sequence with
its own copy of its keys: a causal one, or one with no mask. At worst, each query is such a run.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from opreg.engines.transformers.options import Scoring
from opreg.runtime.operators import attention


class VarlenCall(NamedTuple):
    queries: tuple[Tensor, Tensor]  # the sequence and the token of each
    keys: tuple[Tensor, Tensor]
    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    mask: dict[str, Any]  # `causal` and `window`


def attend_varlen(query: Tensor, key: Tensor, value: Tensor, calls: list[VarlenCall], options: Scoring) -> Tensor:
    out = query.new_zeros(*query.shape[:-1], value.shape[-1])
    for call in calls:
        queries, keys = (tuple(x.to(query.device) for x in index) for index in (call.queries, call.keys))
        out[queries] = attention(
            query[queries],
            key[keys],
            value[keys],
            cu_seqlens_q=call.cu_seqlens_q.to(query.device),
            cu_seqlens_k=call.cu_seqlens_k.to(query.device),
            **call.mask,
            **options,
        )
    return out


def varlen_calls(key_range: Tensor) -> list[VarlenCall]:
    """`key_range` is [B, queries, 2]. A query that sees no key is in no call."""
    sees_keys = key_range[..., 0] < key_range[..., 1]
    stays = pad((key_range[:, 1:] == key_range[:, :-1]).all(dim=-1), (1, 0))
    kinds = (sees_keys & ~stays, True), (sees_keys & stays, False)
    return [_call(key_range, is_chosen, causal) for is_chosen, causal in kinds if is_chosen.any()]


def _call(key_range: Tensor, is_chosen: Tensor, causal: bool) -> VarlenCall:
    sequence, token = is_chosen.nonzero(as_tuple=True)
    start, end = key_range[is_chosen].unbind(dim=-1)
    window = int((end - start).max())
    next_end = end[:-1] + causal
    next_start = start[:-1].maximum(next_end - window)
    continues = (sequence[1:] == sequence[:-1]) & (start[1:] == next_start) & (end[1:] == next_end)
    cu_seqlens_q = pad(~continues, (1, 1), value=True).nonzero()[:, 0]
    first, last = cu_seqlens_q[:-1], cu_seqlens_q[1:] - 1
    kv_lens = end[last] - start[first]
    cu_seqlens_k = pad(kv_lens.cumsum(dim=0), (1, 0))
    run = torch.repeat_interleave(kv_lens)  # of each copied key
    keys = sequence[first][run], (start[first] - cu_seqlens_k[:-1])[run] + torch.arange(len(run), device=run.device)
    mask = {"causal": causal, "window": window if window < kv_lens.max() else None}
    return VarlenCall((sequence, token), keys, cu_seqlens_q, cu_seqlens_k, mask)
