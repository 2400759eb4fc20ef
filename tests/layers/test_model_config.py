"""Configs as users have them, and bad ones."""

import json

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
        ({"rope_scaling": {"type": "linear", "factor": 1e12}}, "factor asks for a table"),
        ({"rope_scaling": {"type": "yarn", "factor": 2, "beta_medium": 3}}, "beta_medium is not supported"),
        ({"rope_scaling": {"mrope_section": [8, 8, 8]}}, "mrope_section .* sums to 24"),
        ({"rope_scaling": "linear"}, "rope_scaling is 'linear'"),
        ({"model_type": "gptj", "rotary_dim": 7}, "rotary_dim is 7"),
        ({"partial_rotary_factor": 0.5}, "model_type 'llama' ignores it"),
        ({"hidden_size": None}, "head_dim is missing"),
        ({"max_position_embeddings": None}, "max_position_embeddings is missing"),
        ({"rotary_emb_base": 1e4}, "older name rotary_emb_base"),
        ({"ROPE_THETA": 3.0}, "given twice"),
        ({"model_type": "gemma3_text"}, "choose a layer_type from full_attention, sliding_attention"),
        ({"model_type": "falcon", "alibi": True}, "alibi is True"),
        ({"model_type": "nanochat"}, "opposite direction"),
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


def test_an_unknown_model_type_is_told_what_was_assumed():
    with pytest.warns(UserWarning, match="'alpaca', and assumes head_size=64, rotary_dim=32.*is_neox_style=True"):
        RotaryEmbedding.from_config(LLAMA | {"model_type": "alpaca", "partial_rotary_factor": 0.5})
