"""The sweep: every text model of transformers that has a RoPE is equal to ours, refused, or warned of."""

import copy
import json
import warnings

import pytest
import torch

from opreg import ConfigError, RotaryEmbedding
from opreg.layers.families import _tables, family_of
from support import DATA

transformers = pytest.importorskip("transformers")
import transformers_models as models  # noqa: E402

MODELS = models.text_models()
KNOWN = sorted(name for name in MODELS if family_of(name).pairing)
REAL_CONFIGS = json.loads((DATA / "model_configs.json").read_text())
TABLE_LENGTH = 2048


def sections(*counts, **more):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(counts), **more}}


# What a family's default config lacks to be built, or to reach a rotation.
COMPLETIONS = {
    "bamba": {"attn_layer_indices": [1]},
    "chameleon": {"vocabulary_map": {}},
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
    "recurrent_gemma": {"max_position_embeddings": 8192},
}
SCALINGS = {
    "linear": {"factor": 4.0},
    "yarn": {"factor": 16.0, "original_max_position_embeddings": 4096, "mscale": 1.0, "mscale_all_dim": 0.7},
    "llama3": {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 512},
}


def config_of(model_type, **keys):
    return models.config_class(MODELS[model_type])(**copy.deepcopy(COMPLETIONS.get(model_type, {}) | keys))


def build(config, **options):
    with warnings.catch_warnings(action="error", category=UserWarning):
        return RotaryEmbedding.from_config(config, table_length=TABLE_LENGTH, **options)


def assert_rotates_like_transformers(config, *forms, **options):
    """`forms` are what opreg is given, and `config` what transformers is."""
    model = models.build(MODELS[config.model_type], copy.deepcopy(config))
    positions = torch.randint(TABLE_LENGTH, (3, models.TOKENS) if models.takes_three_axes(model) else (models.TOKENS,))
    seen = {(each.layer_type, each.before.shape): each for each in models.rotations(model, positions)}
    assert seen
    for rotation in seen.values():
        for form in forms:
            layer = build(form, layer_type=rotation.layer_type, **options)
            assert layer.head_size == rotation.head_size or rotation.before.shape[-1] == layer.head_size
            lanes = rotation.before.shape[-1]
            heads = torch.nn.functional.pad(rotation.before, (0, layer.head_size - lanes))
            ours = layer(positions, heads, None)[0][..., :lanes]
            if rotation.deinterleaves:
                ours = torch.cat([ours[..., ::2], ours[..., 1::2]], dim=-1)
            scale = rotation.after.abs().max().item()
            torch.testing.assert_close(ours, rotation.after, rtol=0, atol=1e-3 * scale)


@pytest.mark.parametrize("model_type", KNOWN)
def test_a_known_family_equals_transformers_from_its_object_and_its_file(model_type, tmp_path):
    config = config_of(model_type)
    config.save_pretrained(tmp_path)
    assert_rotates_like_transformers(config, config, tmp_path / "config.json")


@pytest.mark.parametrize("model_type", sorted(set(MODELS) - set(KNOWN)))
def test_any_other_family_is_refused_or_warned_of(model_type):
    with pytest.raises((ConfigError, UserWarning)):
        build(config_of(model_type))


def test_every_listed_family_is_swept():
    assert {
        name for table in ("pairing", "refused") for names in _tables()[table].values() for name in names.split()
    } <= set(MODELS)


@pytest.mark.parametrize("model_type", KNOWN)
def test_omitted_keys_take_the_familys_defaults(model_type):
    full = config_of(model_type).to_dict()
    omitted = ("rope_parameters", "rope_theta", "rope_scaling", "partial_rotary_factor", "head_dim", "per_layer_config")
    sparse = {key: value for key, value in full.items() if key not in omitted}
    completed = models.config_class(MODELS[model_type]).from_dict(copy.deepcopy(sparse))
    for layer_type in set(full.get("layer_types") or [None]):
        try:
            ours = build(sparse, layer_type=layer_type)
        except ConfigError as error:
            pytest.skip(f"refused: {error}")
        theirs = build(completed, layer_type=layer_type)
        assert repr(ours) == repr(theirs)
        assert torch.equal(ours.cos_sin_cache, theirs.cos_sin_cache)


@pytest.mark.parametrize("rule", SCALINGS)
@pytest.mark.parametrize(
    "model_type", ["llama", "phi", "glm4", "gemma3_text", "deepseek_v3", "qwen2_vl_text", "qwen3_vl_text", "olmo3"]
)
def test_an_older_scaled_config_equals_transformers(model_type, rule):
    keys = {key: value for key, value in config_of(model_type).to_dict().items() if key != "rope_parameters"}
    keys |= {"rope_theta": 5e5, "rope_scaling": {"rope_type": rule, **SCALINGS[rule]}}
    assert_rotates_like_transformers(models.config_class(MODELS[model_type]).from_dict(copy.deepcopy(keys)), keys)


@pytest.mark.parametrize("name", REAL_CONFIGS)
def test_a_real_models_config_equals_transformers(name):
    keys = REAL_CONFIGS[name]
    model_type = keys["model_type"] + "_text" * (keys["model_type"] not in MODELS)
    config = config_of(model_type, **{key: value for key, value in keys.items() if key != "model_type"})
    # At short positions, transformers' LongRoPE takes its short factors.
    assert_rotates_like_transformers(config, keys, config, max_position=TABLE_LENGTH)


@pytest.mark.parametrize("name", ["Phi-3.5-mini-instruct", "dynamic"])
def test_rules_that_follow_the_length_equal_transformers_at_the_longest(name):
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    dynamic = {
        "model_type": "llama",
        "max_position_embeddings": 4096,
        "rope_scaling": {"type": "dynamic", "factor": 4.0},
    }
    config = transformers.AutoConfig.for_model(**copy.deepcopy(REAL_CONFIGS.get(name, dynamic)))
    frequencies, multiplier = ROPE_INIT_FUNCTIONS[config.rope_parameters["rope_type"]](config, "cpu", seq_len=16384)
    angles = torch.arange(TABLE_LENGTH)[:, None] * frequencies
    expected = torch.cat([angles.cos(), angles.sin()], dim=1) * multiplier
    torch.testing.assert_close(build(config).cos_sin_cache, expected, rtol=0, atol=3e-4)
