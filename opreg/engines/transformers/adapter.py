"""The attention function that transformers calls, and switching a model to it."""

from typing import Any, TypeVar

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.masking_utils import sdpa_mask

from opreg.core.errors import ConfigError, InvalidInputError
from opreg.engines.transformers.masks import Packing
from opreg.runtime.registry import registry

NAME = "opreg"
UNSUPPORTED = ("dropout", "position_bias", "head_mask", "output_attentions", "indices", "block_indices", "cache")

Model = TypeVar("Model", bound=PreTrainedModel)


def apply(model: Model) -> Model:
    """Make all of `model`'s attention run on the registry, with its soft cap, window, sinks and scale."""
    model.set_attn_implementation(NAME)
    if model.config._attn_implementation != NAME:  # transformers only logs that
        raise ConfigError(f"{type(model).__name__} does not take its attention from transformers' AttentionInterface")
    return model


@torch.compiler.disable  # type: ignore[untyped-decorator]  # a mask is read on the host
def _attend(
    module: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **given: Any
) -> tuple[Tensor, None]:
    """query, key, value: [B, H, T, D]. The result is [B, T, H, D]."""
    for name in UNSUPPORTED:
        if isinstance(given.get(name), Tensor) or given.get(name):
            raise InvalidInputError(f"opreg's attention has no {name}; use attn_implementation='eager' for that")
    query, key, value = (x.transpose(1, 2) for x in (query, key, value))
    if torch.is_autocast_enabled(query.device.type):
        query, key, value = (x.to(torch.get_autocast_dtype(query.device.type)) for x in (query, key, value))
    attention = registry.get("attention")
    sinks = given.get("s_aux")
    options = {
        "scale": given.get("scaling"),
        "soft_cap": given.get("softcap"),
        "sinks": None if sinks is None else sinks.float(),
    }
    if attention_mask is not None:
        return Packing.of(attention_mask, len(query), query.shape[1], key.shape[1]).attend(
            attention, query, key, value, options
        ), None
    # Without a mask, transformers means what scaled_dot_product_attention does: one query sees every key,
    # and several are the first tokens of their sequence, whatever room a static cache has after them.
    causal = getattr(module, "is_causal", True) if given.get("is_causal") is None else given["is_causal"]
    causal = bool(causal) and query.shape[1] > 1
    if causal:
        key, value = key[:, : query.shape[1]], value[:, : query.shape[1]]
    return attention(query, key, value, causal=causal, **options), None


def _mask(**arguments: Any) -> Any:
    """The usual mask, but with a version even under inference mode, so that it is read once for all layers."""
    with torch.inference_mode(False):
        return sdpa_mask(**arguments)


AttentionInterface.register(NAME, _attend)
AttentionMaskInterface.register(NAME, _mask)
