"""Attention over one sequence and its gradients, a tile of queries and keys at a time, in float32."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from opreg_torch.mask import Mask

ELEMENTS_AT_ONCE = 2**23  # of a tile's scores, and of its keys: 32 MB each
KEYS_IN_ONE_SUM = 1024  # a matrix product adds one term after another, so its error grows with their number

Fetch = Callable[[int, int], tuple[Tensor, Tensor]]  # keys and values `start` to `stop`, float32 [n, Hk, D]


@dataclass(frozen=True)
class Scoring:
    scale: float
    soft_cap: float | None
    sinks: Tensor | None
    alibi_slopes: Tensor | None

    def scores(self, query: Tensor, key: Tensor) -> Tensor:
        """Capped, but not masked: [Hk, Tq, group, keys], from `by_kv_head`'s query and a key [keys, Hk, D]."""
        scores = product(query.flatten(1, 2) * self.scale, key.permute(1, 2, 0))
        if self.soft_cap:
            scores.div_(self.soft_cap).tanh_().mul_(self.soft_cap)
        return scores.view(*query.shape[:3], len(key))


@dataclass(frozen=True)
class Tile:
    """Some queries of a sequence against some of its keys."""

    mask: Mask
    queries: range
    keys: range
    device: torch.device

    @cached_property
    def hidden(self) -> Tensor | None:
        return self.mask.hidden(self.queries, self.keys, self.device)

    def cleaned(self, rows: Tensor) -> Tensor:
        """Keys or values with 0 for those that no query sees, which may hold NaN."""
        if self.hidden is None or not self.mask.may_have_gaps:
            return rows
        return rows.masked_fill(self.hidden.all(dim=0)[:, None, None], 0)

    def finish(self, scores: Tensor, alibi_slopes: Tensor | None) -> Tensor:
        """Add the bias to capped scores [Hk, Tq, group, keys] and mask them, in place."""
        if alibi_slopes is not None:
            distances = self.mask.distances(self.queries, self.keys, self.device).abs_()
            scores -= alibi_slopes.reshape(len(scores), 1, -1, 1) * distances[:, None]
        return scores if self.hidden is None else scores.masked_fill_(self.hidden[:, None], -torch.inf)


def attend(query: Tensor, mask: Mask, fetch: Fetch, scoring: Scoring, out: Tensor, lse: Tensor) -> None:
    """Fill out [Tq, Hq, Dv] and lse [Tq, Hq] for query [Tq, Hq, D]."""
    (queries, heads, head_size), keys = query.shape, mask.keys
    keys_at_once = max(1, min(keys, ELEMENTS_AT_ONCE // (heads * head_size)))
    queries_at_once = max(1, ELEMENTS_AT_ONCE // (heads * max(keys_at_once, head_size)))
    for row in range(0, queries, queries_at_once):
        rows = slice(row, row + queries_at_once)
        wide, seen = query[rows].float(), mask.seen_range(rows.start, rows.stop)
        accumulator = wide.new_zeros(out[rows].shape)
        running_lse = wide.new_full(lse[rows].shape, -torch.inf)
        if scoring.sinks is not None:
            running_lse[:] = scoring.sinks
        for start in seen[::keys_at_once]:
            tile = Tile(mask, range(queries)[rows], range(start, min(seen.stop, start + keys_at_once)), query.device)
            key, value = map(tile.cleaned, fetch(tile.keys.start, tile.keys.stop))
            scores = tile.finish(scoring.scores(_by_kv_head(wide, key.shape[1]), key), scoring.alibi_slopes)
            accumulator, running_lse = merge(accumulator, running_lse, *_weighted(scores, value))
        out[rows], lse[rows] = accumulator, running_lse


def merge(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> tuple[Tensor, Tensor]:
    def share(part: Tensor, own: Tensor, other: Tensor) -> Tensor:
        return (part * torch.sigmoid(own - other)[..., None]).masked_fill_((own == -torch.inf)[..., None], 0)

    return share(out_a, lse_a, lse_b) + share(out_b, lse_b, lse_a), torch.logaddexp(lse_a, lse_b)


def add_gradients(mask: Mask, scoring: Scoring, by_query: list[Tensor], by_key: list[Tensor]) -> None:
    """Recompute one sequence's weights, and add to its float32 gradients.

    by_query: query, grad_output, lse, delta and grad_query, each [Tq, Hq, ...]; a score's gradient is
        `weight * (grad_weight - delta)`
    by_key: key, value, grad_key and grad_value, each [Tk, Hk, ...]
    """
    (queries, heads, _), (_, kv_heads, _) = by_query[0].shape, by_key[0].shape
    step = max(1, int((ELEMENTS_AT_ONCE / heads) ** 0.5))
    for row in range(0, queries, step):
        query, grad_output, lse, delta, grad_query = (
            _by_kv_head(x[row : row + step].float(), kv_heads) for x in by_query
        )
        seen = mask.seen_range(row, row + step)
        for start in seen[::step]:
            tile = Tile(
                mask, range(queries)[row : row + step], range(start, min(start + step, seen.stop)), query.device
            )
            key, value, grad_key, grad_value = (x[start : tile.keys.stop].float() for x in by_key)
            key, value = tile.cleaned(key), tile.cleaned(value)
            scores = scoring.scores(query, key)
            slope = scoring.scale * (1 - (scores / scoring.soft_cap).square()) if scoring.soft_cap else scoring.scale
            weights = tile.finish(scores, scoring.alibi_slopes).sub_(lse).exp_()
            grad_weights = product(grad_output.flatten(1, 2), value.permute(1, 2, 0)).view_as(weights)
            grad_scores = (weights * (grad_weights - delta) * slope).flatten(1, 2)
            grad_query += product(grad_scores, key.transpose(0, 1)).view_as(grad_query)
            grad_key += product(grad_scores.mT, query.flatten(1, 2)).transpose(0, 1)
            grad_value += product(weights.flatten(1, 2).mT, grad_output.flatten(1, 2)).transpose(0, 1)


def _weighted(scores: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """One tile's out [Tq, Hq, Dv] and lse [Tq, Hq]. `scores` are overwritten."""
    row_max = scores.amax(dim=-1, keepdim=True).clamp_(min=torch.finfo(torch.float32).min)
    weights = scores.sub_(row_max).exp_()
    row_sum = weights.sum(dim=-1, keepdim=True)
    parts = zip(weights.flatten(1, 2).split(KEYS_IN_ONE_SUM, dim=2), value.split(KEYS_IN_ONE_SUM), strict=True)
    products = (product(some, values.transpose(0, 1)) for some, values in parts)
    out = sum(products, start=next(products)).unflatten(1, scores.shape[1:3]) / row_sum
    lse = row_max + row_sum.log()
    return out.transpose(0, 1).flatten(1, 2), lse.transpose(0, 1).flatten(1)


def _by_kv_head(rows: Tensor, kv_heads: int) -> Tensor:
    """A view [Hk, Tq, group, ...], so that a KV head's queries share one product."""
    grouped: Tensor = rows.unflatten(1, (kv_heads, -1))
    return grouped.transpose(0, 1)


def product(a: Tensor, b: Tensor) -> Tensor:
    """With `out=`, it is exempt from autocast."""
    return torch.bmm(a, b, out=a.new_empty(*a.shape[:2], b.shape[2]))
