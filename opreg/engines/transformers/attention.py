"""The attention function that transformers calls. It computes what the module's `eager_attention_forward` does.

Like eager, it takes what a query sees from the mask alone. With no mask every query sees every key, whatever
`is_causal`, `sliding_window` or `cu_seq_lens_q` say.
"""

import inspect
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from opreg.core.errors import InvalidInputError
from opreg.engines.transformers.masks import LazyMask
from opreg.engines.transformers.padding import unread_queries
from opreg.engines.transformers.plan import Plan, plan_ranges, plan_unpadded
from opreg.engines.transformers.ranges import read_band, read_dense, read_padding, refusal
from opreg.runtime.operators import attention

# Models give these in place of what they would have put into eager's mask, or expect more than the result for them.
UNSUPPORTED = ("position_bias", "head_mask", "output_attentions", "indices", "block_indices", "cache")
# The arguments of eager functions that are dealt with. Any other that one names is refused if it is given.
UNDERSTOOD = frozenset({"scaling", "dropout", "softcap", "s_aux", "sliding_window", "is_causal"})
BLIND_QUERIES_AT_ONCE = 256  # bounds the memory of their scores

_plans: WeakIdKeyDictionary = WeakIdKeyDictionary()  # a model's layers share their masks


@torch.compiler.disable  # type: ignore[untyped-decorator]  # a mask is read on the host
def attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None = None, **given: Any
) -> tuple[Tensor, None]:
    """query, key, value: [B, H, T, D]. The result is [B, T, H, D]."""
    options = _options(module, given)
    if not query.dim() == key.dim() == value.dim() == 4:
        raise refusal(f"batch of batches, and {type(module).__name__} has a query of {list(query.shape)}")
    query, key, value = (x.transpose(1, 2) for x in (query, key, value))
    if torch.is_autocast_enabled(query.device.type):
        query, key, value = (x.to(torch.get_autocast_dtype(query.device.type)) for x in (query, key, value))
    if attention_mask is None or not query.numel() or not key.numel():
        return attention(query, key, value, **options).contiguous(), None

    plan = _plan(attention_mask, query, key, given)
    if plan.is_whole:
        (part,) = plan.parts
        return attention(query, key[part.keys], value[part.keys], **options, **part.options).contiguous(), None
    result = query.new_zeros(*query.shape[:-1], value.shape[-1])
    for part in plan.parts:
        result[part.queries] = attention(
            query[part.queries], key[part.keys], value[part.keys], **options, **part.options
        )
    if options["sinks"] is None:  # a sink takes all the weight of a query that sees no key
        for sequence, tokens in plan.blind:
            result[sequence, tokens] = _attend_blind(query, key, value, attention_mask, sequence, tokens, options)
    return result, None


def _options(module: nn.Module, given: dict[str, Any]) -> dict[str, Any]:
    """The options of `attention` that do what the module's eager function does with the arguments `given`."""
    module_class: type = type(module)
    named = _eager_arguments(module_class)
    for name in (*UNSUPPORTED, *sorted((named or UNDERSTOOD) - UNDERSTOOD)):
        if isinstance(given.get(name), Tensor) or given.get(name):
            raise refusal(name)
    if module.training and given.get("dropout"):
        raise refusal("dropout")
    # A model hands its caller's keywords down to here, and eager ignores those that it does not know.
    has_cap = named is None or "softcap" in named
    has_sinks = named is None or "s_aux" in named or hasattr(module, "sinks")
    sinks = given.get("s_aux") if has_sinks else None
    return {
        "scale": given.get("scaling"),
        "soft_cap": given.get("softcap") if has_cap else None,
        "sinks": None if sinks is None else sinks.float(),
    }


@cache
def _eager_arguments(module_class: type) -> frozenset[str] | None:
    """What the eager function that the class's `forward` refers to takes after the mask. None if there is none."""
    for base in module_class.__mro__:
        forward = inspect.unwrap(vars(base).get("forward", object))
        for name in forward.__code__.co_names if inspect.isfunction(forward) else ():
            if name.endswith("eager_attention_forward") and name in forward.__globals__:
                return frozenset(list(inspect.signature(forward.__globals__[name]).parameters)[5:])
    return None


def _plan(mask: Tensor, query: Tensor, key: Tensor, given: dict[str, Any]) -> Plan:
    """The plan for `mask`, which is read only if no earlier layer has read it in its present state."""
    if not isinstance(mask, Tensor):
        raise InvalidInputError(f"opreg's attention needs its mask as a tensor, not as {type(mask).__name__}")
    if mask.requires_grad and torch.is_grad_enabled():
        raise refusal("bias, and this mask is one that is being trained")
    shape = len(query), query.shape[1], key.shape[1]
    unread = unread_queries(mask, given)
    if mask.is_inference():  # it has no version, so a change in place would go unnoticed
        return _read(mask, shape, unread, query.device)

    # Some models slice the mask anew in each layer. The slices share their base, and its version.
    base = mask if mask._base is None else mask._base
    if base not in _plans or _plans[base][0] != mask._version:
        _plans[base] = mask._version, {}
    plans: dict[object, Plan] = _plans[base][1]
    view = mask.shape, mask.stride(), mask.storage_offset()
    use = view, shape, unread, query.device, torch.is_inference_mode_enabled()
    if use not in plans:
        plans[use] = _read(mask, shape, unread, query.device)
    return plans[use]


def _read(mask: Tensor, shape: tuple[int, int, int], unread: int, device: torch.device) -> Plan:
    if isinstance(mask, LazyMask) and mask._version == 0 and mask.shape == (shape[0], 1, *shape[1:]):
        padding = read_padding(mask)
        plan = plan_unpadded(mask) if padding is None else None
        return plan or plan_ranges(read_band(mask, padding, unread), device)
    return plan_ranges(read_dense(_broadcast(mask, shape)), device)


def _broadcast(mask: Tensor, shape: tuple[int, int, int]) -> Tensor:
    """The mask as [B, queries, keys], as adding it to the scores would stretch it."""
    full = mask[(None,) * (4 - mask.dim())][..., : shape[2]]
    if full.dim() != 4 or full.shape[1] != 1:
        raise InvalidInputError(
            f"opreg's attention needs one mask for all heads, [B, 1, T, keys], not {list(mask.shape)}"
        )
    if any(size not in (1, wanted) for size, wanted in zip(full[:, 0].shape, shape, strict=True)):
        raise InvalidInputError(f"the attention mask is {list(mask.shape)}, but [B, T, keys] is {list(shape)}")
    return full[:, 0].expand(shape)


def _attend_blind(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, sequence: int, tokens: Tensor, options: dict[str, Any]
) -> Tensor:
    """Eager's result [tokens, H, D] for queries that see no key, which comes of rounding and needs its formula.

    The usual mask is so large that it swallows the scores, and the result is the mean of all values. That result means
    nothing, but a convolution or a recurrence may carry it to real tokens.
    """
    shape = len(query), query.shape[1], key.shape[1]
    group = query.shape[2] // key.shape[2]
    is_usual = isinstance(mask, LazyMask) and mask._version == 0
    if is_usual and not (query.requires_grad or key.requires_grad):
        return value[sequence].mean(dim=0).repeat_interleave(group, dim=0)
    keys, values = (x[sequence].repeat_interleave(group, dim=1) for x in (key, value))
    scale = query.shape[-1] ** -0.5 if options["scale"] is None else options["scale"]
    results = []
    for some in tokens.split(BLIND_QUERIES_AT_ONCE):
        scores = torch.einsum("qhd,khd->hqk", query[sequence, some], keys) * scale
        if cap := options["soft_cap"]:
            scores = cap * torch.tanh(scores / cap)
        weights = (scores + _broadcast(mask, shape)[sequence, some]).softmax(dim=-1, dtype=torch.float32)
        results.append(torch.einsum("hqk,khd->qhd", weights.to(values.dtype), values))
    return torch.cat(results)
