"""The backward pass of attention."""

from collections.abc import Callable, Iterator, Mapping
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from opreg.core.spec import Arguments

SCORES_AT_ONCE = 2**23  # 32 MB for each of a tile's few temporaries


def of_attention(
    attend: Callable[..., Any], arguments: Arguments, gradients: Mapping[str, Tensor]
) -> tuple[Tensor | None, ...]:
    """Recomputes the weights a tile at a time, in float32, so no score matrix is ever whole."""
    query, key, value, sinks = (arguments[name] for name in ("query", "key", "value", "sinks"))
    out, lse = attend(**arguments | {"return_lse": True})
    # The softmax's gradient is weight * (d_weight - centre).
    centre = (gradients["out"].float() * out).sum(dim=-1) - (gradients["lse"] if arguments["return_lse"] else 0)
    lse = lse.masked_fill(lse == -torch.inf, torch.inf)  # a row without keys has no weights
    d_query, d_key, d_value = (x.new_zeros(x.shape, dtype=torch.float32) for x in (query, key, value))
    for rows, keys in _sequences(arguments):
        by_query = (x[rows] for x in (query, gradients["out"], lse[..., None], centre[..., None], d_query))
        _accumulate(arguments, list(by_query), [x[keys] for x in (key, value, d_key, d_value)])
    d_sinks = None
    if sinks is not None:
        d_sinks = -((sinks.float() - lse).exp() * centre).reshape(-1, len(sinks)).sum(dim=0).to(sinks.dtype)
    return d_query.to(query.dtype), d_key.to(key.dtype), d_value.to(value.dtype), d_sinks


def _sequences(arguments: Arguments) -> Iterator[tuple[Any, Any]]:
    """Each sequence's index into the queries, and into the keys."""
    query = arguments["query"]
    if arguments["cu_seqlens_q"] is not None:
        spans = (pairwise(arguments[name].tolist()) for name in ("cu_seqlens_q", "cu_seqlens_k"))
        yield from ((slice(*rows), slice(*keys)) for rows, keys in zip(*spans, strict=True))
    elif query.dim() == 4:
        yield from ((i, i) for i in range(len(query)))
    else:
        yield None if query.dim() == 2 else slice(None), slice(None)


def _accumulate(options: Arguments, by_query: list[Tensor], by_key: list[Tensor]) -> None:
    """One sequence. Below, t counts queries, s keys, h KV heads and g the query heads of one."""
    (queries, heads, head_size), (keys, kv_heads, _) = by_query[0].shape, by_key[0].shape
    scale = head_size**-0.5 if options["scale"] is None else options["scale"]
    cap, window = options["soft_cap"], min(options["window"] or keys, keys)
    step = max(1, int((SCORES_AT_ONCE / heads) ** 0.5))
    for row in range(0, queries, step):
        q, d_out, lse, centre, d_q = (x[row : row + step].unflatten(1, (kv_heads, -1)).float() for x in by_query)
        position = keys - queries + row
        first, stop = (max(0, position - window + 1), position + len(q)) if options["causal"] else (0, keys)
        for start in range(first, stop, step):
            k, v, d_k, d_v = (x[start : min(start + step, stop)].float() for x in by_key)
            scores = torch.einsum("thgd,shd->thgs", q, k) * scale
            slope = scale
            if cap:
                squashed = torch.tanh(scores / cap)
                scores, slope = cap * squashed, scale * (1 - squashed.square())
            if options["causal"]:
                behind = torch.arange(len(q), device=q.device)[:, None] - torch.arange(len(k), device=q.device)
                behind = (behind + position - start)[:, None, None]
                scores = scores.masked_fill((behind < 0) | (behind >= window), -torch.inf)
            weights = (scores - lse).exp()
            d_scores = weights * (torch.einsum("thgd,shd->thgs", d_out, v) - centre) * slope
            d_q += torch.einsum("thgs,shd->thgd", d_scores, k)
            d_k += torch.einsum("thgs,thgd->shd", d_scores, q)
            d_v += torch.einsum("thgs,thgd->shd", weights, d_out)
