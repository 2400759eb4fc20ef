"""What a file states is what the layer gets, wherever transformers would put a default model's value."""

from contextlib import nullcontext

import pytest

from opreg import ConfigError, RotaryEmbedding, mrope_positions

pytest.importorskip("transformers")
from family_checks import without_transformers

SHAPE = {"hidden_size": 128, "num_attention_heads": 2, "head_dim": 64, "max_position_embeddings": 64}
TEXT = SHAPE | {"rope_theta": 777}
LINEAR = {"rope_type": "linear", "factor": 2.0}
FULL, SLIDING = "full_attention", "sliding_attention"
TWO_LAYERS = {"num_hidden_layers": 2, "layer_types": [SLIDING, FULL]}
MIMO = TEXT | TWO_LAYERS | {"model_type": "mimo_v2_flash", "swa_rope_theta": 55, "partial_rotary_factor": 0.5}
LONGROPE = {"type": "longrope", "short_factor": [1] * 32, "long_factor": [2] * 32}

# name: (the config, a layer type, part of the layer's repr)
STATED = {
    "a part in an unexpected table": ({"model_type": "llava", "llm_config": TEXT}, None, "=64, base=777,"),
    "a part of another name": ({"model_type": "llava", "language_model_config": TEXT}, None, "=64, base=777,"),
    "a part one level deeper": (
        {"model_type": "qwen3_asr", "thinker_config": {"text_config": TEXT | {"model_type": "qwen3_asr_text"}}},
        None,
        "head_size=64, rotary_dim=64, max_position=64, base=777,",
    ),
    "keys above the part": (
        TEXT | {"model_type": "fuyu", "text_config": {"model_type": "persimmon"}},
        None,
        "head_size=64, rotary_dim=32, max_position=64, base=777,",
    ),
    "scaling above the part": (
        {"model_type": "llava", "rope_scaling": LINEAR, "text_config": TEXT | {"model_type": "llama"}},
        None,
        "base=777, is_neox_style=True, scaling=Linear",
    ),
    "today's name in an old family": (TEXT | {"model_type": "gpt_neox"}, None, "base=777,"),
    "a base beside a default table": (TEXT | {"model_type": "apertus"}, None, "base=777,"),
    "a share that the class fixes": (TEXT | {"model_type": "bamba", "partial_rotary_factor": 0.25}, None, "dim=16,"),
    "null for no scaling": (TEXT | {"model_type": "gpt_oss", "rope_scaling": None}, None, "scaling=Default"),
    "one base for both types": (TEXT | {"model_type": "olmo3"}, SLIDING, "base=777,"),
    "the full layers' base": (MIMO, FULL, "rotary_dim=32, max_position=64, base=777,"),
    "the sliding layers' base": (MIMO, SLIDING, "rotary_dim=32, max_position=64, base=55,"),
    "one table for two types": (SHAPE | {"model_type": "gemma3_text", "rope_parameters": LINEAR}, FULL, "=Linear"),
    "an original length in the table": (
        TEXT | {"model_type": "phi3", "rope_scaling": LONGROPE | {"original_max_position_embeddings": 16}},
        None,
        "max_position=16,",
    ),
    "a base for each layer": (
        SHAPE | TWO_LAYERS | {"model_type": "granite_swa", "layer_rope_theta": [55, 777]},
        FULL,
        "base=777,",
    ),
}


@pytest.mark.parametrize("name", STATED)
def test_a_stated_value_is_kept(name):
    keys, layer_type, words = STATED[name]
    assert words in repr(RotaryEmbedding.from_config(keys, layer_type=layer_type))


def test_a_base_that_could_be_either_layer_types_is_asked_for():
    keys = TEXT | {"model_type": "gemma4_text"}
    with pytest.raises(ConfigError, match=r"rope_theta is 777.* pass base"):
        RotaryEmbedding.from_config(keys, layer_type=FULL)
    assert "base=777," in repr(RotaryEmbedding.from_config(keys, layer_type=FULL, base=777))


def test_layers_of_one_type_that_differ_are_refused():
    keys = SHAPE | {"model_type": "alpaca", "layer_types": [FULL] * 2, "per_layer_config": {"1": {"head_dim": 32}}}
    with pytest.raises(ConfigError, match="differ in head_size, with 64 and 32"):
        RotaryEmbedding.from_config(keys, layer_type=FULL, is_neox_style=True)


@pytest.mark.parametrize(
    ("keys", "layer_type"),
    [
        ({"model_type": "cohere2"}, FULL),
        ({"model_type": "smollm3", "no_rope_layers": [1, 0]}, FULL),
        ({"model_type": "qwen3_next", "layer_types": ["linear_attention", FULL]}, "linear_attention"),
    ],
)
def test_a_layer_type_that_rotates_nothing_is_refused(keys, layer_type):
    keys = SHAPE | TWO_LAYERS | keys
    assert RotaryEmbedding.from_config(keys).head_size == 64
    with pytest.raises(ConfigError, match="have no RoPE"):
        RotaryEmbedding.from_config(keys, layer_type=layer_type)


@pytest.mark.parametrize("installed", [nullcontext, without_transformers])
@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"architectures": ["CohereForCausalLM"]}, "is_neox_style=False"),
        ({"architectures": ["GPTJForCausalLM"], "model_type": "my_fork", "rotary_dim": 8}, "rotary_dim=8,"),
        ({"architectures": ["MiniCPM3ForCausalLM"], "qk_rope_head_dim": 16}, "is_neox_style=True"),
        ({"architectures": ["HunYuanDenseV1ForCausalLM"]}, "is_neox_style=True"),
        ({"architectures": ["Qwen2VLForConditionalGeneration"], "head_dim": 128}, "sections=(16, 24, 24)"),
        ({"text_config": SHAPE | {"architectures": ["Glm4ForCausalLM"]}}, "rotary_dim=32,"),
    ],
)
def test_a_family_is_known_by_its_class(keys, words, installed):
    with installed():
        assert words in repr(RotaryEmbedding.from_config(SHAPE | keys))


def test_the_images_of_a_family_are_known_by_its_class():
    keys = {"architectures": ["Qwen2VLForConditionalGeneration"]}
    assert mrope_positions(keys, [7, *[151655] * 4, 8], [[1, 4, 4]])[1] == -2
