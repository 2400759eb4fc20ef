"""Values that a config states for single layers."""

from pydantic import BaseModel

from opreg.layers.fields import Keys, validated

# Keys that may hold a list with an entry for each layer, and the key that an entry stands for.
LISTS = {
    **dict.fromkeys(("head_dim", "head_dims", "head_sizes"), "head_dim"),
    "num_attention_heads": "num_attention_heads",
    "num_attention_heads_per_layer": "num_attention_heads",
    "num_key_value_heads": "num_key_value_heads",
    "intermediate_size": "intermediate_size",
    "moe_intermediate_size": "moe_intermediate_size",
    "sliding_window": "sliding_window",
    "rope_theta": "rope_theta",
    "layer_rope_theta": "rope_theta",  # 0 for a layer without RoPE
    "partial_rotary_factor": "partial_rotary_factor",
    "partial_rotary_factors": "partial_rotary_factor",
    "no_rope_layers": "is_rotated",  # despite its name, 1 for a layer with RoPE
}


class _Layers(BaseModel):
    per_layer_config: dict[int, Keys] = {}


def with_lists_by_layer(keys: Keys) -> Keys:
    """`keys` with the entries of each such list moved into `per_layer_config`."""
    layers = validated(_Layers, keys).per_layer_config
    lists = {key: values for key, values in keys.items() if key in LISTS and isinstance(values, list)}
    for key, values in lists.items():
        for index, value in enumerate(values):
            layers[index] = {LISTS[key]: value} | layers.get(index, {})
    return {key: value for key, value in keys.items() if key not in lists} | {"per_layer_config": layers}
