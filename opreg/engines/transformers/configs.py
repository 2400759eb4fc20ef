"""The configs from which the modules of a model choose their masks and their attention."""

from collections.abc import Iterable, Iterator

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

NAME, WITH_FALLBACK = "opreg", "opreg_or_eager"


def parts(model: nn.Module) -> list[PreTrainedModel]:
    """The model and its sub-models, the outermost first."""
    return [module for module in model.modules() if isinstance(module, PreTrainedModel)]


def configs_to_switch(model: PreTrainedModel) -> list[PreTrainedConfig]:
    kept = {id(config) for part in parts(model) if not part._can_set_attn_implementation() for config in _held(part)}
    return [model.config, *(config for config in _held(model) if id(config) not in kept)]


def copied_configs(model: PreTrainedModel) -> list[PreTrainedConfig]:
    """Those that `set_attn_implementation` misses, such as the config of a layer that was deep-copied."""
    others = (part.config for part in parts(model) if type(part.config) is not type(model.config))
    declared = {id(config) for config in _with_sub_configs([model.config, *others])}
    return [config for config in configs_to_switch(model) if id(config) not in declared]


def _held(model: nn.Module) -> Iterator[PreTrainedConfig]:
    return _with_sub_configs(value for module in model.modules() for value in vars(module).values())


def _with_sub_configs(values: Iterable[object]) -> Iterator[PreTrainedConfig]:
    for value in {id(value): value for value in values}.values():
        if isinstance(value, PreTrainedConfig):
            yield value
            yield from _with_sub_configs(getattr(value, name, None) for name in value.sub_configs)
