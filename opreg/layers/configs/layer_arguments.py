"""The arguments of one RoPE layer for a set of a model's layers: those must agree, and nothing may be a guess."""

from typing import Any

from opreg.core.errors import ConfigError, quoted
from opreg.layers.configs import unread_keys
from opreg.layers.configs.families import FULL, SLIDING
from opreg.layers.configs.model_config import ModelConfig, Overrides
from opreg.layers.fields import Keys, NoRopeError, validated
from opreg.layers.table import RopeSpec, rule_name

WITHOUT_ATTENTION = ("linear_attention", "mamba", "conv", "recurrent", "moe", "mlp")  # layer types


def layer_arguments(config: ModelConfig, layer_type: str | None, max_position: int | None, **overrides: Any) -> Keys:
    """Those of `get_rope`, on which all the layers of `layer_type` that have a RoPE must agree."""
    own = validated(Overrides, overrides | {"max_position": max_position})
    config.table(layer_type)  # refuses a type that is unknown, or missing where the tables differ
    found = [config.arguments_of(kind, keys, own) for kind, keys in _rotated_layers(config, layer_type)]
    if not found:
        raise NoRopeError(f"its layers{f' of type {quoted(layer_type)}' if layer_type else ''} have no RoPE")
    for name, value in found[0].items():
        for other in (each[name] for each in found if each[name] is not value and each[name] != value):
            choice = "" if layer_type else "choose a layer_type, or "
            values = f"{quoted(value)} and {quoted(other)}"
            raise ConfigError(f"its layers differ in {name}, with {values}; {choice}pass the layer's own as {name}")
    reasons = open_questions(config, found[0])
    if asked := [name for name in reasons if name not in own.model_fields_set]:
        hint = " (rope_scaling={} is no scaling)" if "rope_scaling" in asked else ""
        raise ConfigError(
            f"{'; '.join(reasons[name] for name in asked)}. "
            f"Look in the model's code, and pass {' and '.join(asked)} to from_config{hint}"
        )
    return found[0]


def is_rotated(config: ModelConfig, kind: str | None, layer: Keys) -> bool:
    """Whether a layer of this type, with these keys of its own, has a RoPE."""
    tables, traits = config.tables(), config.family.traits
    is_exempt = "rotates_dense_layers_too" in traits and "dense" in config.mlp_layer_types
    only_sliding = "rotates_only_sliding_layers" in traits and not is_exempt
    return not (
        kind in WITHOUT_ATTENTION
        or (kind and None not in tables and kind not in tables)
        or (kind not in (None, SLIDING) and only_sliding and (SLIDING in config.layer_types or not config.layer_types))
        or 0 in (layer.get("rope_theta"), layer.get("is_rotated"))
    )


def _rotated_layers(config: ModelConfig, layer_type: str | None) -> list[tuple[str | None, Keys]]:
    """The type and the own keys of each different layer that is meant."""
    kinds: list[str | None] = [*config.layer_types]
    if set(kinds) <= set(WITHOUT_ATTENTION) or (layer_type and layer_type not in kinds):
        count = config.num_hidden_layers if type(config.num_hidden_layers) is int else 0
        owns = [*config.per_layer_config.values(), *[{}] * (len(config.per_layer_config) < max(count, 1))]
        kinds = [layer_type] if layer_type or None not in config.tables() else [FULL, SLIDING]
        layers = [(kind, own) for kind in kinds for own in ([{}] if config.layer_types else owns)]
    else:
        layers = [(kind, config.per_layer_config.get(index, {})) for index, kind in enumerate(kinds)]
    meant = (layer for layer in layers if layer_type in (None, layer[0]) and is_rotated(config, *layer))
    return list({repr(layer): layer for layer in meant}.values())


def open_questions(config: ModelConfig, arguments: Keys) -> dict[str, str]:
    """For each of these arguments of `get_rope` that is a guess, why the config does not settle it."""
    is_divided = not (config.head_dim or config.qk_rope_head_dim)
    found = unread_keys.contradictions(config.unread, arguments, config.num_attention_heads if is_divided else None)
    reasons = {name: f"{key}, and opreg does not know how the model reads that" for name, key in found.items()}
    reasons |= config.unsettled
    if not config.family.pairing and config.rope_local_base_freq and rule_name(arguments["rope_scaling"]) != "default":
        reasons["rope_scaling"] = "the config does not say which types of layer are scaled"
    if not config.is_known:
        reasons["is_neox_style"] = (
            f"opreg does not know model_type {quoted(config.model_type)}, and would assume "
            f"{RopeSpec.parse(**arguments).summary()}"
        )
    return reasons
