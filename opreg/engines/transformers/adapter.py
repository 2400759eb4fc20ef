"""Switching a model to opreg's attention."""

import inspect
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, TypeVar

from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig, PreTrainedModel

from opreg.core.errors import ConfigError
from opreg.engines.transformers import batching
from opreg.engines.transformers.attention import attend
from opreg.engines.transformers.fallback import attend_or_eager
from opreg.engines.transformers.layers import swap_layers
from opreg.engines.transformers.masks import make_mask
from opreg.engines.transformers.memo import renewed
from opreg.engines.transformers.packing import check_receipt, packing_keywords
from opreg.engines.transformers.padding import is_plain_decoder, padding_keywords
from opreg.engines.transformers.refusal import Refusal

NAME, WITH_FALLBACK = "opreg", "opreg_or_eager"

Model = TypeVar("Model", bound=PreTrainedModel)

for name, function in ((NAME, attend), (WITH_FALLBACK, attend_or_eager), (batching.NAME, batching.attend_batch)):
    AttentionInterface.register(name, function)
    if not name.startswith("paged|"):  # under the prefix, a model would make masks that the manager has not asked for
        AttentionMaskInterface.register(name, make_mask)


def apply(model: Model, *, fallback: bool = False) -> Model:
    """Run `model`'s attention, norms and gates on opreg, and return the model. Its results equal those under `eager`.

    A sub-model with attention code of its own keeps that. Raises `ConfigError`, and changes nothing, if the model as a
    whole cannot be switched. A call that needs what opreg's attention lacks raises `InvalidInputError`.
    With `fallback`, the layer's own eager attention serves that call, and `registry.report()` says so.
    """
    # A wrapper, such as PEFT's or torch.compile's, has the model inside.
    modules = model.modules() if isinstance(model, nn.Module) else ()
    outermost = next((module for module in modules if isinstance(module, PreTrainedModel)), None)
    if outermost is None:
        raise ConfigError(f"apply takes a model of transformers, not {type(model).__name__}")
    name = type(outermost).__name__
    if not outermost._can_set_attn_implementation():
        raise ConfigError(f"{name} does not take its attention from transformers' AttentionInterface")
    configs = _configs_to_switch(outermost)
    if any(config.output_attentions for config in configs):
        raise ConfigError(f"opreg's attention has no output_attentions, which the config of {name} asks for")
    parts = (part for part in outermost.modules() if isinstance(part, PreTrainedModel))
    declared = {id(config) for config in _with_sub_configs(part.config for part in parts)}
    copies = [config for config in configs if id(config) not in declared]
    parameters = inspect.signature(outermost.forward).parameters.values()
    hook = partial(
        _before_forward,
        copies=copies,
        may_skip_padding=is_plain_decoder(outermost),
        names=[each.name for each in parameters if each.kind == each.POSITIONAL_OR_KEYWORD],
        takes_any=any(each.kind == each.VAR_KEYWORD for each in parameters),
    )

    # `set_attn_implementation` misses the copies of a config that some modules hold, and enters sub-models that cannot
    # be switched. Either way one implementation would get the masks of another.
    for config in configs:
        config._attn_implementation_internal = WITH_FALLBACK if fallback else NAME
    if not any(getattr(known, "func", None) is _before_forward for known in outermost._forward_pre_hooks.values()):
        outermost.register_forward_pre_hook(hook, with_kwargs=True)
        outermost.register_forward_hook(check_receipt, with_kwargs=True)
    swap_layers(outermost)
    if hasattr(outermost, "init_continuous_batching"):
        vars(outermost)["init_continuous_batching"] = batching.InitBatching(outermost, (NAME, WITH_FALLBACK))
    return model


def _configs_to_switch(model: PreTrainedModel) -> list[PreTrainedConfig]:
    parts = (part for part in model.modules() if isinstance(part, PreTrainedModel))
    kept = {id(config) for part in parts if not part._can_set_attn_implementation() for config in _configs(part)}
    return [model.config, *(config for config in _configs(model) if id(config) not in kept)]


def _configs(model: nn.Module) -> Iterator[PreTrainedConfig]:
    """Every config from which a module of `model` may choose its masks or its attention."""
    return _with_sub_configs(value for module in model.modules() for value in vars(module).values())


def _with_sub_configs(values: Iterable[object]) -> Iterator[PreTrainedConfig]:
    for value in {id(value): value for value in values}.values():
        if isinstance(value, PreTrainedConfig):
            yield value
            yield from _with_sub_configs(getattr(value, name, None) for name in value.sub_configs)


def _before_forward(
    model: PreTrainedModel,
    args: tuple[Any, ...],
    keywords: dict[str, Any],
    *,
    copies: list[PreTrainedConfig],
    may_skip_padding: bool,
    names: list[str],
    takes_any: bool,
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """`names` are those of the model's positional parameters, and `takes_any` says that it has `**kwargs`."""
    current = model.config._attn_implementation
    for config in copies:  # which transformers does not switch
        if config._attn_implementation != current:
            config._attn_implementation_internal = current
    if current not in (NAME, WITH_FALLBACK):
        return None
    if keywords.get("output_attentions"):  # not every model tells its attention
        raise Refusal("output_attentions")
    if "attention_mask" in keywords:
        keywords = keywords | {"attention_mask": renewed(keywords["attention_mask"])}
    if not takes_any:
        return args, keywords
    given = {name: args[place] for place, name in enumerate(names[: len(args)])} | keywords
    padding = padding_keywords(model, given) if may_skip_padding else {}
    return args, keywords | packing_keywords(args, given) | padding
