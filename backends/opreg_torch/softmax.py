"""Attention over one sequence, a tile of queries and keys at a time, in float32."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

ELEMENTS_AT_ONCE = 2**23  # of a tile's scores, and of its keys: 32 MB each

Fetch = Callable[[int, int], tuple[Tensor, Tensor]]  # keys and values `start` to `stop`, float32 [n, Hk, D]


@dataclass(frozen=True)
class Scoring:
    scale: float
    soft_cap: float | None
    causal: bool
    window: int | None
    sinks: Tensor | None

    def first_seen(self, position: int) -> int:
        return 0 if self.window is None else max(0, position - self.window + 1)


def attend(query: Tensor, keys: int, fetch: Fetch, scoring: Scoring, out: Tensor, lse: Tensor) -> None:
    """Fill out [Tq, Hq, Dv] and lse [Tq, Hq] for query [Tq, Hq, D]."""
    queries, heads, head_size = query.shape
    keys_at_once = max(1, min(keys, ELEMENTS_AT_ONCE // (heads * head_size)))
    queries_at_once = max(1, ELEMENTS_AT_ONCE // (heads * max(keys_at_once, head_size)))
    for row in range(0, queries, queries_at_once):
        rows = slice(row, row + queries_at_once)
        tile, position = query[rows].float() * scoring.scale, keys - queries + row
        total = tile.new_zeros(out[rows].shape)
        total_lse = tile.new_full(lse[rows].shape, -torch.inf)
        if scoring.sinks is not None:
            total_lse[:] = scoring.sinks
        stop = min(keys, position + len(tile)) if scoring.causal else keys
        for start in range(scoring.first_seen(position), stop, keys_at_once):
            key, value = fetch(start, min(stop, start + keys_at_once))
            total, total_lse = merge(total, total_lse, *_tile(tile, key, value, position - start, scoring))
        out[rows], lse[rows] = total, total_lse


def merge(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> tuple[Tensor, Tensor]:
    def share(part: Tensor, own: Tensor, other: Tensor) -> Tensor:
        return (part * torch.sigmoid(own - other)[..., None]).masked_fill_((own == -torch.inf)[..., None], 0)

    return share(out_a, lse_a, lse_b) + share(out_b, lse_b, lse_a), torch.logaddexp(lse_a, lse_b)


def _tile(query: Tensor, key: Tensor, value: Tensor, position: int, scoring: Scoring) -> tuple[Tensor, Tensor]:
    """`position` is the first query's, counted from the first key. A KV head's queries share one product."""
    (queries, heads, _), (keys, kv_heads, _) = query.shape, key.shape
    grouped = query.unflatten(1, (kv_heads, -1)).transpose(0, 1).flatten(1, 2)
    # Products with `out=` are exempt from autocast.
    scores = torch.bmm(grouped, key.permute(1, 2, 0), out=query.new_empty(*grouped.shape[:2], keys))
    if scoring.soft_cap:
        scores.div_(scoring.soft_cap).tanh_().mul_(scoring.soft_cap)
    scores = scores.unflatten(1, (queries, -1))
    if scoring.causal and (position < keys - 1 or scoring.first_seen(position + queries - 1) > 0):
        at = torch.arange(position, position + queries, device=query.device)
        behind = at[:, None, None] - torch.arange(keys, device=query.device)
        reach = min(scoring.window or position + queries, position + queries)
        scores = scores.masked_fill_((behind < 0) | (behind >= reach), -torch.inf)
    peak = scores.amax(dim=-1, keepdim=True).clamp_(min=torch.finfo(torch.float32).min)
    weights = scores.sub_(peak).exp_()
    mass = weights.sum(dim=-1, keepdim=True)
    out = query.new_empty(*grouped.shape[:2], value.shape[-1])
    out = torch.bmm(weights.flatten(1, 2), value.transpose(0, 1), out=out).unflatten(1, (queries, -1)) / mass
    lse = peak + mass.log()
    return out.transpose(0, 1).reshape(queries, heads, -1), lse.transpose(0, 1).reshape(queries, heads)
