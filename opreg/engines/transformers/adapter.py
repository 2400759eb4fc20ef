"""Switching a model to opreg's attention."""

from functools import wraps
from typing import Any, TypeVar

from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from opreg.core.errors import ConfigError
from opreg.engines.transformers import batching
from opreg.engines.transformers.attention import attend
from opreg.engines.transformers.configs import NAME, WITH_FALLBACK, configs_to_switch, parts
from opreg.engines.transformers.fallback import attend_or_eager
from opreg.engines.transformers.forward import switch_forward
from opreg.engines.transformers.layers import swap_layers
from opreg.engines.transformers.masks import make_mask
from opreg.engines.transformers.packing import check_receipt
from opreg.engines.transformers.padding import is_plain_decoder

Model = TypeVar("Model", bound=PreTrainedModel)

for name, function in ((NAME, attend), (WITH_FALLBACK, attend_or_eager), (batching.NAME, batching.attend_batch)):
    AttentionInterface.register(name, function)
    if not name.startswith("paged|"):  # under the prefix, a model would make masks that the manager has not asked for
        AttentionMaskInterface.register(name, make_mask)

_choose_attention = PreTrainedModel.get_correct_attn_implementation


@wraps(_choose_attention)
def _choose_attention_and_switch(model: PreTrainedModel, *args: Any, **keywords: Any) -> str:
    """A model can get opreg's attention without `apply`: by name, or from the config of a switched model.

    Its calls must be prepared all the same. This method is where transformers settles a model's attention.
    """
    name: str = _choose_attention(model, *args, **keywords)
    if name in (NAME, WITH_FALLBACK) and model._can_set_attn_implementation():
        for part in parts(model):
            switch_forward(part)
            vars(part)["opreg_last_attention"] = None  # its layers may not be built yet
    return name


PreTrainedModel.get_correct_attn_implementation = _choose_attention_and_switch  # type: ignore[method-assign,assignment]


def apply(model: Model, *, fallback: bool = False) -> Model:
    """Run `model`'s attention, delta rule, norms and gates on opreg, and return it. Results equal those under `eager`.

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
    configs = configs_to_switch(outermost)
    if any(config.output_attentions for config in configs):
        raise ConfigError(f"opreg's attention has no output_attentions, which the config of {name} asks for")

    # `set_attn_implementation` misses the copies of a config that some modules hold, and enters sub-models that cannot
    # be switched. Either way one implementation would get the masks of another.
    for config in configs:
        config._attn_implementation_internal = WITH_FALLBACK if fallback else NAME
    _switch_forwards(outermost)
    swap_layers(outermost)
    if hasattr(outermost, "init_continuous_batching"):
        vars(outermost)["init_continuous_batching"] = batching.InitBatching(outermost, (NAME, WITH_FALLBACK))
    return model


def _switch_forwards(model: PreTrainedModel) -> None:
    for part in parts(model):
        switch_forward(part)
        vars(part)["opreg_skips_padding"] = part is model and is_plain_decoder(model)


def _before_forward(model: PreTrainedModel, args: Any, keywords: Any, **_: Any) -> None:
    """A model that 0.2.0 pickled has this hook and `check_receipt`. Its first call replaces them."""
    for hooks, flags in (
        (model._forward_pre_hooks, model._forward_pre_hooks_with_kwargs),
        (model._forward_hooks, model._forward_hooks_with_kwargs),
    ):
        for key, hook in list(hooks.items()):
            if getattr(hook, "func", hook) in (_before_forward, check_receipt):
                del hooks[key], flags[key]
    _switch_forwards(model)
