"""Finds transformers' text models and records the rotations in their forward passes.

A model is built at its full width but without weights: every projection returns noise. Its own code
picks the table, the pairing, the lanes and the axes.
"""

import importlib
import inspect
import re
import sys
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from unittest.mock import patch

import torch
import transformers
from torch import nn
from torch.overrides import TorchFunctionMode
from transformers.initialization import no_init_weights
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

TOKENS = 7  # no model has 7 heads, so this tells the token axis
# These models keep their rotary code in the attention module.
BUILT_PER_LAYER = ("CodeGenModel", "GPTJModel", "MoshiModel", "RecurrentGemmaModel", "RoFormerModel")
NOT_ATTENTION = re.compile(r"(Experts|JetMoeMoE|Mixer|MambaLayer|DeltaNet|DeltaAttention|Rglru|LightningAttention)$")


@cache
def text_models(package="*"):
    """Every model that takes tokens and builds a rotary module, by its config's model_type."""
    models = [getattr(transformers, name) for name in BUILT_PER_LAYER if package in ("*", name[:-5].lower())]
    for path in sorted(Path(transformers.__file__).parent.glob(f"models/{package}/modeling_*.py")):
        if b"RotaryEmbedding(" in path.read_bytes():
            module = importlib.import_module(f"transformers.models.{path.parent.name}.{path.stem}")
            models += filter(_is_rotary_text_model, vars(module).values())
    return {
        config_class(model).model_type: model
        for model in models
        if "text_config" not in config_class(model).sub_configs
    }


@cache
def model_of(model_type):
    """None if this transformers lacks it. Some families have a config class of their own, but another's model."""
    if model_type not in transformers.CONFIG_MAPPING:
        return text_models().get(model_type)
    package = transformers.CONFIG_MAPPING[model_type].__module__.split(".")[2]
    return text_models(package).get(model_type) or getattr(transformers, MODEL_MAPPING_NAMES[model_type])


def config_class(model):
    declared = inspect.signature(model.__init__).parameters["config"].annotation
    return declared if hasattr(declared, "model_type") else model.config_class


def _is_rotary_text_model(model):
    return (
        isinstance(model, type)
        and issubclass(model, transformers.PreTrainedModel)
        and any("RotaryEmbedding" in name for name in inspect.unwrap(model.__init__).__code__.co_names)
        and {"input_ids", "position_ids"} <= set(inspect.signature(model.forward).parameters)
    )


@dataclass
class Rotation:
    layer_type: str | None
    head_size: int  # the attention module's; some rotate only a leading slice
    before: torch.Tensor  # [TOKENS, H, lanes]
    after: torch.Tensor
    deinterleaves: bool
    scale: float  # of the attention module's softmax


class Weightless(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is nn.functional.linear:
            return torch.randn(*args[0].shape[:-1], len(args[1]))
        if func is nn.functional.embedding:
            return torch.randn(*args[0].shape, args[1].shape[1])
        if func in (torch.empty, torch.zeros, torch.ones, torch.randn):
            shapeless = func(*args, **kwargs | {"device": "meta"})
            if shapeless.numel() > 2**18:
                return shapeless
        return func(*args, **kwargs)


def build(model_class, config):
    config._attn_implementation = "eager"
    with Weightless(), no_init_weights():
        model = model_class(config).eval()
    for module in model.modules():
        for tensors in (module._parameters, module._buffers):
            for name, tensor in tensors.items():
                if tensor is not None and (tensor.is_meta or isinstance(tensor, nn.Parameter)):
                    tensors[name] = torch.tensor(0.5, dtype=tensor.dtype).expand(tensor.shape)
        if NOT_ATTENTION.search(type(module).__name__):
            module.forward = lambda hidden_states, *args, **kwargs: hidden_states
    return model


def takes_three_axes(model):
    return any(hasattr(module, "recomposition_frequencies") for module in model.modules())


def rotations(model, positions, **inputs):
    """What the attention layers of `model` did to their queries and keys at `positions`."""
    seen = []
    layer_types = getattr(model.config, "layer_types", None)
    depth = {
        module: int(number[1]) for name, module in model.named_modules() if (number := re.search(r"\.(\d+)\.", name))
    }

    def spy(name, rotate):
        def recording(*args, **kwargs):
            results = rotate(*args, **kwargs)
            attention = sys._getframe(1).f_locals["self"]
            if "Indexer" not in type(attention).__name__:
                sizes = ("qk_rope_head_dim", "head_dim", "head_size", "attention_head_size")
                outputs = results if isinstance(results, tuple) else [results]
                seen.extend(
                    Rotation(
                        layer_types[depth[attention]] if layer_types else None,
                        next(getattr(attention, size) for size in sizes if hasattr(attention, size)),
                        _by_token(before),
                        _by_token(after),
                        name.endswith("interleave"),
                        getattr(attention, "scaling", 1.0),
                    )
                    for before, after in zip([*args, *kwargs.values()], outputs, strict=False)
                    if after is not None
                )
            return results

        return recording

    source = sys.modules[type(model).__module__]
    inputs = inputs or {"input_ids": torch.ones(1, TOKENS, dtype=torch.long)}
    with ExitStack() as stack, torch.no_grad(), Weightless():
        for name in filter(re.compile("apply_rotary").match, list(vars(source))):
            stack.enter_context(patch.object(source, name, spy(name, getattr(source, name))))
        model(**inputs, position_ids=positions.unsqueeze(-2), use_cache=False)
    return seen


def _by_token(heads):
    return heads[0].movedim(heads[0].shape.index(TOKENS), 0).clone()
