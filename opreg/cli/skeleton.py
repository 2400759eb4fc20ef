"""What a config leaves to the model's code, read from transformers' modules, which are built without weights."""

import importlib
import logging
import re
import warnings
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

from opreg.core.errors import quoted
from opreg.layers.fields import Keys, stated

log = logging.getLogger("opreg")

MOST_LAYERS = 1024  # each takes milliseconds to build
OTHER_TOWERS = re.compile("vision|visual|image|audio|speech")
QK_NORM = re.compile(r"(q|k|qk|query|key)_(layer_?)?norm")
# The weights that feed a gated activation, and the one that takes its result.
GATE_INPUT = re.compile(r"gate(_up)?_proj|w3|input_linear")
GATE_OUTPUT = re.compile(r"down_proj|w2|output_linear")


@dataclass
class Skeleton:
    attention: dict[int, Keys] = field(default_factory=dict)  # by layer, under the names of a config's keys
    sparse: set[int] = field(default_factory=set)  # the layers whose keys an indexer selects
    recurrent: set[int] = field(default_factory=set)  # those with a recurrence or a convolution
    gate_sizes: list[int] = field(default_factory=list)
    norm_sizes: list[int] = field(default_factory=list)


def skeleton_of(config: Any) -> Skeleton | None:
    """None if transformers cannot build the text model of this config of its own."""
    try:
        model = _built(config)
    except Exception as error:  # models raise all kinds
        log.debug("the model's calls are derived from its config alone: %s", quoted(error))
        return None
    found = Skeleton()
    for name, module in model.named_modules():
        if OTHER_TOWERS.search(name):
            continue
        if _is_rms_norm(module):
            found.norm_sizes += [len(weight) for weight in module.parameters() if weight.dim() == 1]
        if not (number := re.search(r"\.(\d+)(\.|$)", name)):
            continue
        layer = int(number[1])
        if isinstance(module, nn.Conv1d) or hasattr(module, "A_log"):
            found.recurrent.add(layer)
        if _is_attention(module):
            found.attention.setdefault(layer, _attention_keys(module))
            found.sparse |= {layer} if getattr(module, "indexer", None) is not None else set()
        if size := _gate_size(module, config.hidden_size):
            found.gate_sizes.append(size)
    return found


def _built(config: Any) -> nn.Module:
    from transformers import MODEL_MAPPING

    if config.num_hidden_layers > MOST_LAYERS:
        raise ValueError(f"it has more than {MOST_LAYERS} layers")
    if type(config) in MODEL_MAPPING:
        kind: Any = MODEL_MAPPING[type(config)]
    else:  # the text part of a composite
        source = importlib.import_module(type(config).__module__.replace("configuration_", "modeling_"))
        models = (each for name, each in vars(source).items() if re.search("(?<!PreTrained)Model$", name))
        kind = next(each for each in models if getattr(each, "config_class", None) is type(config))
    with (
        patch("huggingface_hub.constants.HF_HUB_OFFLINE", True),  # some modules would fetch their kernels
        warnings.catch_warnings(action="ignore"),
        torch.device("meta"),
    ):
        model: nn.Module = kind._from_config(config, attn_implementation="eager")
    return model


def _is_rms_norm(module: nn.Module) -> bool:
    return "RMSNorm" in type(module).__name__


def _is_attention(module: nn.Module) -> bool:
    """Softmax attention itself: neither a recurrence of that name, nor a wrapper."""
    if not re.search("(?<!Linear)(?<!Lightning)(Attention|MLA)$", type(module).__name__):
        return False
    return not any(hasattr(part, "A_log") for part in module.modules()) and not any(
        map(_is_attention, module.children())
    )


def _attention_keys(module: nn.Module) -> Keys:
    def count(*names: str) -> int | None:
        values = (getattr(module, name, None) for name in names)
        return next((value for value in values if type(value) is int and value > 0), None)

    head_size = count("head_dim", "head_size", "attention_head_size")
    value_size, group = count("v_head_dim"), count("num_key_value_groups")
    heads, kv_heads = count("num_heads", "num_attention_heads"), count("num_key_value_heads", "num_kv_heads")
    if isinstance(out := getattr(module, "o_proj", None), nn.Linear) and (size := value_size or head_size):
        heads = heads or out.in_features // size
    if getattr(module, "multi_query", False) and not getattr(module, "new_decoder_architecture", False):
        kv_heads = 1
    norms = (child for name, child in module.named_children() if QK_NORM.fullmatch(name) and _is_rms_norm(child))
    keys = {
        "head_dim": head_size,
        "v_head_dim": value_size,
        "num_attention_heads": heads,
        "num_key_value_heads": heads // group if heads and group else kv_heads,
        "sinks": getattr(module, "sinks", None) is not None,
        "qk_norm": any(weight.shape == (head_size,) for norm in norms for weight in norm.parameters()),
    }
    return stated(keys) | ({"window": count("sliding_window")} if hasattr(module, "sliding_window") else {})


def _gate_size(module: nn.Module, hidden_size: int) -> int | None:
    """The width of a gated MLP, or of each of a set of experts."""
    weights = {name.removesuffix(".weight"): weight for name, weight in module.named_parameters()}
    outputs = [weight for name, weight in weights.items() if GATE_OUTPUT.fullmatch(name) and weight.dim() > 1]
    if not outputs or not any(map(GATE_INPUT.fullmatch, weights)):
        return None
    rows, columns = outputs[0].shape[-2:]  # some families keep their experts transposed
    return columns if rows == hidden_size or outputs[0].dim() == 2 else rows
