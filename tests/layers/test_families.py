"""`from_config` against transformers, on released files and one family of each kind. sweep_families.py has all."""

import copy
import json

import pytest
import torch

from opreg import ConfigError, RotaryEmbedding
from support import DATA

transformers = pytest.importorskip("transformers")
from family_checks import (  # noqa: E402
    TABLE_LENGTH,
    assert_repeats,
    build,
    config_of,
    parsed,
    rotations_of,
    softmax_multipliers,
    with_rule,
    without_transformers,
)

# Named after their models, and cut down to the keys that concern RoPE.
RELEASED = {
    name: keys
    for file in ("model_configs.json", "released_configs.json")
    for name, keys in json.loads((DATA / file).read_text()).items()
}
SHAPE = {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 4096}
YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 256}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONGROPE = {"type": "longrope", "short_factor": [1.5] * 32, "long_factor": [4.0] * 32}
MULTIPLIERS = {"short_mscale": 1.2, "long_mscale": 1.3, "original_max_position_embeddings": TABLE_LENGTH}
QUIRKS = {
    "older scaling, on part of a head": {"model_type": "glm4", "rope_scaling": LLAMA3},
    "older scaling, on one kind of layer": {"model_type": "gemma3_text", "rope_scaling": YARN},
    "a key that only vLLM reads": {"model_type": "qwen3", "rope_scaling": YARN | {"attn_factor": 0.9}},
    "another rule's keys": {
        "model_type": "hunyuan_v1_dense",
        "head_dim": 64,
        "rope_scaling": {"type": "dynamic", "alpha": 40.0, "factor": 1.0, "beta_fast": 32, "mscale": 1.0},
    },
    "another family's keys": {"model_type": "llama", "alibi": True, "rotary_dim": 8, "qk_rope_head_dim": 8},
    "a stale position type": {"model_type": "modernbert", "position_embedding_type": "absolute"},
    "stated multipliers": {"model_type": "phimoe", "rope_scaling": LONGROPE | MULTIPLIERS},
    "multipliers that are ignored": {
        "model_type": "phi3",
        "rope_scaling": LONGROPE | MULTIPLIERS,
        "original_max_position_embeddings": TABLE_LENGTH,
    },
    "sections for a larger head": {"model_type": "qwen3_vl_text", "head_dim": 64},
}


@pytest.mark.parametrize("model_type", ["cohere", "gemma4_text", "hy_v4", "jetmoe"])
def test_a_family_equals_transformers_from_its_object_and_its_folder(model_type, tmp_path):
    config = config_of(model_type)
    config.save_pretrained(tmp_path)
    seen = rotations_of(config)
    assert_repeats(*seen, config)
    assert_repeats(*seen, tmp_path)


@pytest.mark.parametrize("name", RELEASED)
def test_a_released_file_equals_transformers(name):
    keys = RELEASED[name]
    flattened = {"model_type": "qwen3_vl_text"} if keys["model_type"] == "qwen3_vl" else {}
    # At short positions, transformers' LongRoPE takes its short factors.
    assert_repeats(*rotations_of(parsed(keys | flattened)), keys, max_position=TABLE_LENGTH)


@pytest.mark.parametrize("quirk", QUIRKS)
def test_a_quirk_is_read_as_transformers_reads_it_also_without_transformers(quirk):
    keys = SHAPE | QUIRKS[quirk]
    seen = rotations_of(parsed(keys))
    assert_repeats(*seen, keys, max_position=TABLE_LENGTH)
    with without_transformers():
        assert_repeats(*seen, keys, max_position=TABLE_LENGTH)


def test_sizes_that_a_text_config_omits_come_from_transformers_or_are_asked_for():
    keys = {"model_type": "llava", "text_config": {"model_type": "llama", "max_position_embeddings": 4096}}
    assert build(keys).head_size == 128
    with without_transformers(), pytest.raises(ConfigError, match="pass head_size"):
        build(keys)


def test_a_text_config_is_found_within_two_composites():
    inner = {"model_type": "paligemma", "text_config": SHAPE | {"model_type": "gemma", "head_dim": 32}}
    assert build({"model_type": "colpali", "vlm_config": inner}).head_size == 32


def test_a_family_without_rope_is_refused():
    with pytest.raises(ConfigError, match="'bert' has no RoPE"):
        build(SHAPE | {"model_type": "bert"})


@pytest.mark.parametrize(("max_position", "length"), [(None, 4096), (16384, 16384)])
@pytest.mark.parametrize("name", ["Phi-3.5-mini-instruct", "dynamic"])
def test_rules_that_follow_the_length_equal_transformers_at_the_longest(name, max_position, length):
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    dynamic = SHAPE | {"model_type": "llama", "rope_scaling": {"type": "dynamic", "factor": 4.0}}
    config = transformers.AutoConfig.for_model(**copy.deepcopy(RELEASED.get(name, dynamic)))
    frequencies, multiplier = ROPE_INIT_FUNCTIONS[config.rope_parameters["rope_type"]](config, "cpu", seq_len=length)
    angles = torch.arange(TABLE_LENGTH)[:, None] * frequencies
    expected = torch.cat([angles.cos(), angles.sin()], dim=1) * multiplier
    table = RotaryEmbedding.from_config(config, max_position=max_position).cos_sin_cache
    assert len(table) == length
    torch.testing.assert_close(table[:TABLE_LENGTH], expected, rtol=0, atol=3e-4)
    with pytest.raises(ConfigError, match=r"beyond 4096 positions.*max_position"):
        RotaryEmbedding.from_config(config, table_length=4097)


@pytest.mark.parametrize(
    ("model_type", "rule"),
    [("deepseek_v3", YARN), ("deepseek_v3", {"rope_type": "linear", "factor": 8.0}), ("ministral3", YARN)],
)
def test_the_softmax_multiplier_is_that_of_the_familys_attention_also_without_transformers(model_type, rule):
    keys = config_of(model_type).to_dict() | {"num_hidden_layers": 1}
    rule = rule | {"mscale": 1.0, "mscale_all_dim": 0.7}
    (expected,) = softmax_multipliers(keys, rule).values()
    assert (expected == 1) == (model_type == "ministral3")
    layer = build(with_rule(keys, rule))
    assert layer.softmax_multiplier == copy.deepcopy(layer).softmax_multiplier == pytest.approx(expected)
    with without_transformers():
        assert build(with_rule(keys, rule)).softmax_multiplier == pytest.approx(expected)
    if rule["rope_type"] == "yarn":
        del layer.softmax_multiplier  # as release 0.1.0 pickled it
        assert copy.deepcopy(layer).softmax_multiplier == pytest.approx(expected)
