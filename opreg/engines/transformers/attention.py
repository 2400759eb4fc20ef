"""The attention function that transformers calls. It computes what the module's `eager_attention_forward` does.

Like eager, it takes what a query sees from the mask. With no mask every query sees every key, whatever `is_causal` or
`sliding_window` say. Unlike eager, it also keeps apart packed sequences that the mask does not.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from opreg.core.errors import InvalidInputError, NoBackendError
from opreg.engines.transformers.fully_masked import with_fully_masked_rows
from opreg.engines.transformers.memo import plan_of
from opreg.engines.transformers.options import Scoring, lacks, scoring
from opreg.engines.transformers.padding import padding_read_last
from opreg.engines.transformers.plan import Plan, Rule
from opreg.engines.transformers.refusal import Refusal, is_readable
from opreg.engines.transformers.separation import sequences_to_separate, with_own_temperature
from opreg.engines.transformers.sequences import Sequences
from opreg.engines.transformers.varlen import attend_varlen
from opreg.runtime.operators import attention

NO_MASK = Plan(Rule(causal=False))


def attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None = None, **given: Any
) -> tuple[Tensor, None]:
    """query, key, value: [B, H, T, D]. The result is [B, T, H, D]."""
    if cause := lacks(module, query, key, attention_mask, given):
        raise Refusal(cause)
    query = with_own_temperature(module, query, given)
    query, sequences = sequences_to_separate(module, query, key, attention_mask, given)
    tensors = tokens_first(query, key, value)
    if not query.numel() or not key.numel():
        attention_mask = sequences = None
    read_last = padding_read_last(module, given)
    return _attend(*tensors, attention_mask, read_last, scoring(module, given), *(sequences or ())), None


def tokens_first(*tensors: Tensor) -> list[Tensor]:
    """[B, H, T, D] as [B, T, H, D], in the dtype that eager's products would have."""
    device = tensors[0].device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        return [x.transpose(1, 2).to(torch.get_autocast_dtype(device)) for x in tensors]
    return [x.transpose(1, 2) for x in tensors]


# torch.compile records the operators that this runs, but not its Python, so the layers of a graph share a mask's plan.
@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    read_last: int | None,
    options: Scoring,
    *sequences: Any,
) -> Tensor:
    plan = NO_MASK if mask is None else plan_of(mask, _checked_shape(mask, query, key))
    if read_last is not None and (not read_last or query.shape[1] != 1):  # a decode step reads its only query
        plan = plan.skipping_padding(read_last)
    if sequences:
        plan = plan.separating(Sequences(*sequences), key.shape[1])
    if plan.rule is not None:
        return _by_rule(query, key, value, plan.rule, plan.cu_seqlens, options)
    out = _by_ranges(query, key, value, plan, options)
    if (
        plan.is_fully_masked is None or options["sinks"] is not None
    ):  # a sink takes all the weight of a fully masked query
        return out
    assert mask is not None
    return with_fully_masked_rows(out, query, key, value, mask, plan, options)


def _by_rule(
    query: Tensor, key: Tensor, value: Tensor, rule: Rule, cu_seqlens: Tensor | None, options: Scoring
) -> Tensor:
    call = partial(attention, causal=rule.causal, window=rule.window, **options)
    if cu_seqlens is None:
        if rule.end is not None:
            key, value = key[:, : rule.end], value[:, : rule.end]
        return call(query, key, value)
    batch, tokens = query.shape[:2]
    bounds = cu_seqlens.to(query.device)
    query, key, value = (x.flatten(0, 1) for x in (query, key, value))
    out = call(query, key, value, cu_seqlens_q=bounds, cu_seqlens_k=bounds)
    return out.view(batch, tokens, *out.shape[1:])


def _by_ranges(query: Tensor, key: Tensor, value: Tensor, plan: Plan, options: Scoring) -> Tensor:
    assert plan.key_range is not None
    if plan.order is not None:
        moved = torch.arange(key.shape[0], device=key.device)[:, None], plan.order.to(key.device)
        key, value = key[moved], value[moved]
    try:
        return attention(query, key, value, key_range=plan.key_range.to(query.device), **options)
    except NoBackendError:
        if not is_readable(plan.key_range):
            raise
    return attend_varlen(query, key, value, plan.varlen_calls, options)


def _checked_shape(mask: Tensor, query: Tensor, key: Tensor) -> tuple[int, int, int]:
    if torch._C._is_tracing():
        raise InvalidInputError("torch.jit.trace cannot record how opreg reads a mask; use torch.export")
    shape = query.shape[0], query.shape[1], key.shape[1]
    batch, _, queries, keys = (1, 1, 1, 1, *mask.shape)[-4:]
    if (batch != shape[0] and batch != 1) or (queries != shape[1] and queries != 1) or (keys < shape[2] and keys != 1):
        raise InvalidInputError(f"the attention mask is {list(mask.shape)}, but [B, T, keys] is {list(shape)}")
    return shape
