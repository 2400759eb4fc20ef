"""Eager's result for a fully masked query: one whose mask hides every key, but with finite values.

That result comes of rounding. The usual mask is so large that it swallows the scores, and the query gets the mean of
all values. This means nothing, but a loss, a convolution or a recurrence may read it.
"""

import torch
from torch import Tensor

from opreg.engines.transformers.lazy_mask import LazyMask
from opreg.engines.transformers.memo import broadcast
from opreg.engines.transformers.options import Scoring
from opreg.engines.transformers.plan import Plan
from opreg.engines.transformers.refusal import is_readable
from opreg.runtime.operators import attention

QUERIES_AT_ONCE = 256  # bounds the memory of their scores
FLAT = 2**-16  # scores within this of 0 give even weights, to the same relative error


def with_fully_masked_rows(
    out: Tensor, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, plan: Plan, options: Scoring
) -> Tensor:
    """`out`, with eager's rows for the plan's fully masked queries. All but the mask are [B, T, H, D]."""
    assert plan.is_fully_masked is not None
    scale = query.shape[-1] ** -0.5 if options["scale"] is None else options["scale"]
    cap, group = options["soft_cap"], query.shape[2] // key.shape[2]
    is_trained = torch.is_grad_enabled() and (query.requires_grad or key.requires_grad)
    is_usual = isinstance(mask, LazyMask) and mask.is_unchanged
    # A graph has refused any mask that is not even.
    if not is_readable(plan.is_fully_masked) or (is_usual and not (is_trained and cap)):
        mean = value.mean(dim=1, keepdim=True)
        rows = mean.repeat_interleave(group, dim=2)
        if is_trained and cap:
            rows = rows + _gradient_under_a_cap(
                query, key, value - mean, plan.is_fully_masked.to(out.device), scale, cap
            )
        elif is_trained:
            rows = rows + _gradient_of_even_weights(query, key * scale, value - mean)
        return torch.where(plan.is_fully_masked.to(out.device)[..., None, None], rows, out)

    out, mask = out.clone(), broadcast(mask, (len(query), query.shape[1], key.shape[1]))
    for sequence, tokens in plan.fully_masked_queries:
        keys, values = (x[sequence].repeat_interleave(group, dim=1) for x in (key, value))
        for some in tokens.split(QUERIES_AT_ONCE):
            scores = torch.einsum("qhd,khd->hqk", query[sequence, some], keys) * scale
            if cap:
                scores = cap * torch.tanh(scores / cap)
            weights = (scores + mask[sequence, some]).softmax(dim=-1, dtype=torch.float32)
            out[sequence, some] = torch.einsum("hqk,khd->qhd", weights.to(values.dtype), values)
    return out


def _gradient_of_even_weights(query: Tensor, key: Tensor, centred_value: Tensor) -> Tensor:
    """Zeros, through which `query` and `key` get the gradient that eager's softmax passes to the swallowed scores.

    At even weights, the result moves by `mean_j(score_j * centred_value_j)`. It sums over the keys first.
    """
    slope = torch.einsum("bkhd,bkhe->bhde", key, centred_value.detach() / key.shape[1])
    change = torch.einsum("bqhd,bhde->bqhe", query, slope.repeat_interleave(query.shape[2] // key.shape[2], dim=1))
    return change - change.detach()


def _gradient_under_a_cap(
    query: Tensor, key: Tensor, centred_value: Tensor, is_fully_masked: Tensor, scale: float, cap: float
) -> Tensor:
    """The same with a soft cap, whose slope differs from score to score.

    Shrinking the scale and the cap alike shrinks the capped scores. That evens the weights and keeps each slope.
    """
    shrink = FLAT / cap
    key_range = torch.stack([torch.zeros_like(is_fully_masked), is_fully_masked], dim=-1) * key.shape[1]
    tensors = (x.float() for x in (query, key, centred_value.detach()))
    change = attention(*tensors, key_range=key_range, scale=scale * shrink, soft_cap=FLAT) / shrink
    return (change - change.detach()).to(query.dtype)
