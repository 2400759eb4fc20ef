"""Configs as users have them, and bad ones."""

import copy
import json
import socket
import subprocess
import sys

import pytest
import torch

from opreg import ConfigError, RotaryEmbedding

LLAMA = {
    "model_type": "llama",
    "hidden_size": 128,
    "num_attention_heads": 2,
    "max_position_embeddings": 64,
    "rope_theta": 5e5,
}
SCALED = LLAMA | {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}
TEXT = json.dumps(SCALED, indent=2)


@pytest.mark.parametrize(
    "content",
    [
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.upper().encode(),
        TEXT.replace("rope_type", "type").encode(),
        TEXT.replace("rope_scaling", "rope_parameters").encode(),
        json.dumps({"model_type": "llava", "text_config": SCALED | {"head_dim": None}}).encode(),
    ],
    ids=["CRLF and BOM", "UTF-16", "upper case", "type", "rope_parameters", "text_config"],
)
def test_a_file_as_users_save_it_gives_the_same_table(content, tmp_path):
    (tmp_path / "config.json").write_bytes(content)
    assert torch.equal(
        RotaryEmbedding.from_config(tmp_path).cos_sin_cache, RotaryEmbedding.from_config(SCALED).cos_sin_cache
    )


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"rope_scaling": {"rope_type": "yran", "factor": 2}}, "unknown rope_type 'yran'; did you mean 'yarn'"),
        ({"rope_scaling": {"type": "linear", "factor": 0}}, "factor is 0"),
        ({"rope_scaling": {"type": "linear", "factor": float("nan")}}, "factor is nan"),
        ({"rope_scaling": {"type": "linear"}}, "factor is missing"),
        ({"rope_scaling": {"factor": 4}}, "factor is 4, but rope_type is missing"),
        ({"rope_theta": float("nan")}, "is nan"),
        ({"rope_scaling": {"type": "linear", "factor": 1e12}}, "factor asks for a table"),
        ({"rope_scaling": {"type": "yarn", "factor": 2, "beta_medium": 3}}, "beta_medium is not supported"),
        ({"rope_scaling": {"mrope_section": [8, 8, 8]}}, "mrope_section .* sums to 24"),
        ({"rope_scaling": "linear"}, "rope_scaling is 'linear'"),
        ({"model_type": "gptj", "rotary_dim": 7}, "rotary_dim is 7"),
        ({"rope_scaling": {"type": "yarn", "factor": 2, "atention_factor": 3}}, "did you mean attention_factor"),
        (SCALED | {"partial_rotary_factor": 0.5}, "model_type 'llama' ignores it; pass rotary_dim"),
        ({"hidden_size": None}, "head_dim is missing"),
        ({"max_position_embeddings": None}, "max_position_embeddings is missing"),
        ({"model_type": "alpaca", "rotary_emb_base": 1e4}, "older name rotary_emb_base"),
        ({"ROPE_THETA": 3.0}, "given twice"),
        ({"model_type": "gemma3_text"}, "choose a layer_type from full_attention, sliding_attention"),
        ({"model_type": "falcon", "alibi": True}, "alibi is True"),
        ({"model_type": "nanochat"}, "opposite direction"),
        ({"model_type": "olmo_hybrid", "rope_parameters": {"rope_theta": None}}, "rope_theta is null"),
        ({"model_type": "granitemoehybrid", "position_embedding_type": None}, "has no RoPE"),
        ({"model_type": "nemotron_h"}, "has no RoPE"),
        ({"model_type": "granite_swa", "num_hidden_layers": 2, "layer_rope_theta": [1e4, 1e6]}, "own as base"),
    ],
)
def test_a_bad_key_is_named(keys, cause):
    with pytest.raises(ConfigError, match=cause):
        RotaryEmbedding.from_config(LLAMA | keys)


@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "No such file"), (TEXT[:-3], "not valid JSON"), ("[]", "table of keys"), (" " * 2**25, "at most")],
    ids=["missing", "cut", "list", "huge"],
)
def test_a_bad_file_is_named(content, cause, tmp_path):
    if content:
        (tmp_path / "model.json").write_text(content)
    with pytest.raises(ConfigError, match=f"model.json: .*{cause}"):
        RotaryEmbedding.from_config(tmp_path / "model.json")


def test_a_folder_without_a_config_is_named(tmp_path):
    with pytest.raises(ConfigError, match=r"has no config\.json"):
        RotaryEmbedding.from_config(tmp_path)


def test_arguments_outrank_the_config():
    layer = RotaryEmbedding.from_config(
        SCALED, head_size=16, rotary_dim=8, base=50, is_neox_style=False, rope_scaling={}
    )
    assert repr(layer) == repr(RotaryEmbedding(16, 8, 64, 50, False))


def test_a_rope_scaling_added_to_a_newer_file_keeps_its_base_and_share():
    parameters = {"rope_type": "default", "rope_theta": 7e4, "partial_rotary_factor": 0.25}
    keys = SCALED | {"model_type": "phi", "rope_parameters": parameters}
    del keys["rope_theta"]
    expected = RotaryEmbedding(64, 16, 64, 7e4, rope_scaling=SCALED["rope_scaling"])
    assert torch.equal(RotaryEmbedding.from_config(keys).cos_sin_cache, expected.cos_sin_cache)


def test_the_older_name_of_the_rule_counts_where_layers_have_their_own_tables():
    keys = LLAMA | {"model_type": "gemma3_text", "rope_scaling": {"type": "linear", "factor": 2.0}}
    assert "scaling=Linear" in repr(RotaryEmbedding.from_config(keys, layer_type="full_attention"))


def test_a_key_that_the_family_ignores_is_logged(caplog):
    assert RotaryEmbedding.from_config(LLAMA | {"partial_rotary_factor": 0.5}).rotary_dim == 64
    assert "partial_rotary_factor is 0.5, but model_type 'llama' ignores it" in caplog.text


def test_a_usual_layer_type_serves_a_file_that_names_none():
    with pytest.raises(ConfigError, match="unknown layer_type 'sliding'"):
        RotaryEmbedding.from_config(LLAMA, layer_type="sliding")
    assert RotaryEmbedding.from_config(LLAMA | {"model_type": "qwen2"}, layer_type="sliding_attention").head_size == 64


@pytest.mark.parametrize(
    "more",
    [{"vocab_size": "many"}, {"num_hidden_layers": 10**12}, {"model_type": "llava"}],
    ids=["transformers rejects it", "transformers would exhaust memory", "transformers passes its keys over"],
)
def test_a_file_that_transformers_cannot_speak_for_is_read_directly(more):
    layer = RotaryEmbedding.from_config(LLAMA | {"model_type": "qwen2"} | more)
    assert repr(layer) == repr(RotaryEmbedding(64, 64, 64, 5e5))


def test_reading_leaves_the_dict_alone_and_uses_neither_network_nor_remote_code(monkeypatch, tmp_path):
    lookups = []

    def refuse(*arguments, **options):
        lookups.append(arguments)
        raise OSError

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    keys = {
        "model_type": "llava",
        "auto_map": {"AutoConfig": "remote.Config"},
        "vision_config": {"model_type": "detr", "backbone": "someone/backbone"},
        "text_config": copy.deepcopy(SCALED),
    }
    before = copy.deepcopy(keys)
    (tmp_path / "config.json").write_text(json.dumps(keys))
    (tmp_path / "remote.py").write_text("raise SystemExit")
    assert len(RotaryEmbedding.from_config(keys).cos_sin_cache) == 128
    assert len(RotaryEmbedding.from_config(tmp_path).cos_sin_cache) == 128
    assert keys == before
    assert not lookups


def test_opreg_does_not_import_transformers_until_it_reads_a_config():
    code = "import sys, opreg; opreg.RotaryEmbedding(8, 8, 8, 100); sys.exit('transformers' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    "keys",
    [
        {"rope_scaling": "x" * 2**20},
        {"rope_scaling": {"type": "x" * 2**20}},
        {"model_type": "alpaca", "rope_scaling": {"x" * 2**20: 1}},
        {"model_type": "alpaca", "position_embedding_type": "x" * 2**20},
        {"head_dim": 10**5000},
    ],
    ids=range(5),
)
def test_a_huge_value_is_not_echoed_whole(keys):
    with pytest.raises(ConfigError) as error:
        RotaryEmbedding.from_config(LLAMA | keys)
    assert len(str(error.value)) < 1000
