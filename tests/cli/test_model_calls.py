"""The calls that the commands derive from a model's config."""

import json
import re
from contextlib import nullcontext

import numpy as np
import pytest
import torch

from opreg import RotaryEmbedding, registry
from opreg.cli.model import model
from opreg.runtime.dispatch.state import state
from opreg.tuning.measure import Step

transformers = pytest.importorskip("transformers")
from family_checks import without_transformers  # noqa: E402

SIZES = {"hidden_size": 256, "num_attention_heads": 8, "num_key_value_heads": 2, "max_position_embeddings": 64}
SIZES |= {"num_hidden_layers": 2, "intermediate_size": 96}
MIMO = {"model_type": "mimo_v2_flash", "head_dim": 192, "v_head_dim": 128, "sliding_window": 9}
MIMO |= {"layer_types": ["full_attention", "sliding_attention"]}


@pytest.fixture
def saved(tmp_path):
    def save(keys):
        (tmp_path / "config.json").write_text(json.dumps(SIZES | keys))
        return tmp_path

    return save


def calls(op, path):
    return Step(state.catalog.spec(op), torch.device("meta"), torch.float32, model(path).at(op, 1)).calls()


@pytest.mark.parametrize("op", ["kv_cache_write", "rope_kv_write", "kv_cache_read", "paged_attention"])
def test_each_type_of_layer_has_the_heads_and_the_value_size_of_the_models_code(op, saved):
    assert [call["value_cache"].shape[2:] for call in calls(op, saved(MIMO))] == [(2, 128), (4, 128)]


def test_sinks_and_windows_are_those_of_each_layer(saved):
    found = [(call["sinks"] is not None, call["window"]) for call in calls("attention", saved(MIMO))]
    assert found == [(False, None), (True, 9)]


@pytest.mark.parametrize(
    ("keys", "has_norm"),
    [
        ({"model_type": "apertus"}, True),
        ({"model_type": "glm4_moe", "use_qk_norm": True}, True),
        ({"model_type": "glm4_moe"}, False),
        ({"model_type": "olmo2"}, False),  # its norms span all heads
    ],
)
def test_a_norm_on_each_head_is_found_in_any_family(keys, has_norm, saved):
    assert [call["q_norm"] is not None for call in calls("rope_kv_write", saved(keys))] == [has_norm]


def test_warmup_builds_every_width_of_norm(opreg_command, saved):
    widths = set()

    @registry.implement("rms_norm", backend="mine", prepare=lambda call: widths.add(int(call.x.shape[-1])))
    def norm(plan, x, weight, eps):
        return x.clone()

    options = "--op", "rms_norm", "--device", "cpu", "--model-config", saved({"model_type": "olmo2"})
    with registry.use(prefer=["mine"]):
        assert not opreg_command("warmup", *options).status
    assert widths == {256, 64}


def test_warmup_covers_both_values_of_what_an_unknown_family_leaves_open(saved):
    path = saved({"model_type": "alpaca", "head_dim": 48, "v_head_dim": 16})
    layers = model(path, gptj=True).with_both_values().layers
    assert {(layer.sizes, layer.is_neox) for layer in layers} == {((48, 16), False)}
    assert len({(layer.sinks, layer.qk_norm) for layer in layers}) == 4
    assert {layer.is_neox for layer in model(path).with_both_values().layers} == {False, True}


def test_a_head_size_in_doubt_is_asked_for(opreg_command, saved):
    options = "explain", "rope", "--device", "cpu", "--model-config", saved({"model_type": "alpaca", "d_head": 48})
    assert "pass --head-size" in opreg_command(*options).err
    assert not opreg_command(*options, "--head-size", 48).status


def test_the_gate_has_the_width_of_the_experts(saved):
    path = saved({"model_type": "qwen3_moe", "moe_intermediate_size": 40})
    assert [call["x"].shape[1] for call in calls("act_and_mul", path)] == [80]
    with without_transformers():
        assert [call["x"].shape[1] for call in calls("act_and_mul", path)] == [192, 80]


@pytest.mark.parametrize("has_transformers", [True, False])
@pytest.mark.parametrize(
    ("keys", "state", "gate"),
    [
        (
            {
                "model_type": "qwen3_next",
                "linear_num_key_heads": 2,
                "linear_num_value_heads": 6,
                "linear_value_head_dim": 64,
            },
            (6, 64, 128),
            (6,),
        ),
        (
            {
                "model_type": "kimi_linear",
                "num_key_value_heads": 8,
                "linear_attn_config": {"num_heads": 3, "head_dim": 32, "kda_layers": [1], "full_attn_layers": [2]},
            },
            (3, 32, 32),
            (3, 32),
        ),
    ],
    ids=["Qwen", "Kimi"],
)
def test_the_delta_rule_has_the_configs_heads(keys, state, gate, has_transformers, saved):
    path = saved(keys)
    with nullcontext() if has_transformers else without_transformers():
        (rule,), (conv,), norms = (calls(op, path) for op in ("gated_delta_rule", "causal_conv1d", "rms_norm"))
    assert (rule["state"].shape[1:], rule["log_decay"].shape[1:]) == (state, gate)
    assert conv["weight"].shape == (2 * rule["key"][0].numel() + rule["value"][0].numel(), 4)
    assert norms[-1]["gate"].shape == rule["value"].shape


@pytest.mark.parametrize(
    ("keys", "lines", "is_served"),
    [
        (
            {"model_type": "nemotron_h", "hybrid_override_pattern": "M*-M", "num_hidden_layers": 4},
            ["0, 3: .*recurrent"],
            True,
        ),
        ({"model_type": "qwen3_next", "num_hidden_layers": 4}, [], True),
        ({"model_type": "deepseek_v32", "num_key_value_heads": 8}, ["0, 1: .*sparse"], False),
        (
            {"model_type": "glm5_next", "num_key_value_heads": 8, "num_hidden_layers": 4},
            ["3: .*sparse"],
            False,
        ),
        ({"model_type": "alpaca", "index_topk": 2048}, ["this model: .*sparse.*index_topk"], False),
    ],
    ids=lambda value: value["model_type"] if isinstance(value, dict) else "",
)
def test_explain_names_the_layers_that_opreg_cannot_serve(keys, lines, is_served, opreg_command, saved):
    if keys["model_type"] not in (*transformers.CONFIG_MAPPING.keys(), "alpaca"):
        pytest.skip("this transformers lacks the family")
    options = "explain", "paged_attention", "--device", "cpu", "--model-config", saved(keys)
    run = opreg_command(*options)
    assert (run.status, "served by" in run.out) == (0, is_served)
    assert all(re.search(f"not served, in (layers )?{line}", run.out) for line in lines)
    assert sum(why["backend"] is None for why in json.loads(opreg_command(*options, "--json").out)) == len(lines)


@pytest.mark.parametrize(
    ("keys", "options", "status", "words"),
    [
        ({"model_type": "llama"}, ["--layer-type", "vision"], 2, "unknown layer_type 'vision'"),
        ({"model_type": "alpaca"}, [], 2, "pass --pairing"),
        ({"model_type": "alpaca"}, ["--pairing", "neox"], 0, ""),
        ({"model_type": "llama", "rope_scaling": {"type": "dynamic", "factor": 4}}, [], 0, ""),
        ({"model_type": "llama", "rope_scaling": {"type": "dynamic", "factor": 4}}, ["--max-position", 256], 1, ""),
    ],
)
def test_compare_holds_a_port_to_the_models_own_rope(keys, options, status, words, opreg_command, saved):
    path, before = saved(keys), torch.randn(1, 40, 1, 32)
    after = RotaryEmbedding(32, 32, 40, 10000).forward_native(torch.arange(40)[None], before, None)[0]
    np.save(path / "before.npy", before)
    np.save(path / "after.npy", after)
    dumps = "--input", path / "before.npy", "--output", path / "after.npy", "--order", "bshd"
    run = opreg_command("compare", "rope", "--model-config", path, *dumps, *options)
    assert (run.status, words in run.err) == (status, True)
