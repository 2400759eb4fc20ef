"""Holds `from_config` to the rotations in a transformers model's forward pass."""

import copy
import sys
import warnings
from contextlib import contextmanager
from unittest.mock import patch

import torch
import transformers

import transformers_models as models
from opreg import RotaryEmbedding

TABLE_LENGTH = 2048


def sections(*counts, **more):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(counts), **more}}


INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 256}
# What a family's default config lacks to be built, or to reach a rotation.
COMPLETIONS = {
    "bamba": {"attn_layer_indices": [1]},
    "chameleon": {"vocabulary_map": {}},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense"] * 32},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "falcon": {"num_hidden_layers": 1},
    "glm4v_moe_text": {"head_dim": 128},
    "glm4v_text": sections(8, 12, 12, partial_rotary_factor=0.5),
    "glm4_moe": {"head_dim": 128},
    "glm_image_text": sections(8, 12, 12, partial_rotary_factor=0.5),
    "granitemoehybrid": {"position_embedding_type": "rope", "layer_types": ["attention"] * 32},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128},
    "lfm2_moe": {"layer_types": ["full_attention"] * 32},
    "minimax": {"layer_types": ["full_attention"] * 32},
    "minimax_m3_vl_text": {"partial_rotary_factor": 0.5},
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 8},
    "qwen3_omni_moe_text": {"head_dim": 128},
    "qwen4_exp_text": INDEXER | {"indexer_budget": 8, "indexer_compress_ratio": 4},
    "recurrent_gemma": {"max_position_embeddings": 8192},
    "step3p5": {"sliding_window": 512},
    "zamba2": {"use_mem_rope": True},
}


def config_class(model_type):
    if model_type in transformers.CONFIG_MAPPING:
        return transformers.CONFIG_MAPPING[model_type]
    return models.config_class(models.model_of(model_type))


def config_of(model_type):
    return config_class(model_type)(**copy.deepcopy(COMPLETIONS.get(model_type, {})))


def parsed(keys):
    """transformers' config of the text model in `keys`."""
    return config_class(keys["model_type"]).from_dict(copy.deepcopy(keys)).get_text_config()


@contextmanager
def without_transformers():
    names = ("transformers", "transformers.models.auto.configuration_auto")
    with patch.dict(sys.modules, dict.fromkeys(names)):
        yield


def build(config, **options):
    with warnings.catch_warnings(action="error", category=UserWarning):
        return RotaryEmbedding.from_config(config, table_length=TABLE_LENGTH, **options)


def rotations_of(config):
    """Random positions, and one rotation at them for each kind of layer."""
    model = models.build(models.model_of(type(config).model_type), copy.deepcopy(config))
    positions = torch.randint(TABLE_LENGTH, (3, models.TOKENS) if models.takes_three_axes(model) else (models.TOKENS,))
    seen = {(each.layer_type, each.before.shape): each for each in models.rotations(model, positions)}
    assert seen
    return positions, list(seen.values())


def with_rule(keys, rule):
    """A config's keys with `rule` in each of its tables of RoPE parameters."""
    table = keys.get("rope_parameters") or {}
    nested = {name: each | rule for name, each in table.items() if isinstance(each, dict)}
    return keys | {"rope_parameters": nested or table | rule}


def softmax_multipliers(keys, rule):
    """For each layer type, how much larger the softmax scale in transformers is with `rule` than without it."""
    rules = {"mscale_all_dim": 0}, rule
    plain, scaled = (rotations_of(parsed(with_rule(keys, each)))[1] for each in rules)
    return {before.layer_type: after.scale / before.scale for before, after in zip(plain, scaled, strict=True)}


def assert_repeats(positions, rotations, form, **options):
    """`form` is the config that opreg is given."""
    for rotation in rotations:
        layer = build(form, layer_type=rotation.layer_type, **options)
        channels = rotation.before.shape[-1]
        assert layer.head_size in (rotation.head_size, channels)
        heads = torch.nn.functional.pad(rotation.before, (0, layer.head_size - channels))
        ours = layer.forward_native(positions, heads, None)[0][..., :channels]
        if rotation.deinterleaves:
            ours = torch.cat([ours[..., ::2], ours[..., 1::2]], dim=-1)
        torch.testing.assert_close(ours, rotation.after, rtol=0, atol=1e-3 * rotation.after.abs().max().item())
