"""Models that bring their own code. Each config has the key names of the released files, with small sizes."""

import json

import pytest

from opreg import ConfigError, RotaryEmbedding

SHAPE = {"hidden_size": 128, "num_attention_heads": 2, "max_position_embeddings": 64}
ALPACA = SHAPE | {"model_type": "alpaca"}
CHATGLM = {"model_type": "chatglm", "hidden_size": 128, "num_attention_heads": 2, "kv_channels": 64, "seq_length": 64}
PARAMS = {"dim": 128, "n_heads": 2, "rope_theta": 5e5, "max_seq_len": 64}
QWEN = SHAPE | {"model_type": "qwen", "rotary_emb_base": 1e6, "seq_length": 16, "use_dynamic_ntk": True}
MPT = {"model_type": "mpt", "d_model": 128, "n_heads": 2, "max_seq_len": 64}
NOMIC = {"model_type": "nomic_bert", "n_embd": 128, "n_head": 2, "n_positions": 64, "rotary_emb_base": 10000}
OWN_CLASS = SHAPE | {"model_type": "llama", "auto_map": {"AutoModelForCausalLM": "modeling_alpaca.AlpacaForCausalLM"}}
LATENT = {"qk_rope_head_dim": 16, "qk_nope_head_dim": 32}

# name: (the config, the arguments of the layer that the model's code amounts to)
UNDERSTOOD = {
    "ChatGLM": (CHATGLM | {"rope_ratio": 50, "original_rope": True}, (64, 32, 64, 5e5, False)),
    "params.json": (PARAMS, (64, 64, 64, 5e5, False)),
    "Qwen 1": (QWEN, (64, 64, 16, 1e6, True)),
    "InternLM": (
        SHAPE | {"model_type": "internlm", "rotary": {"base": 300, "type": "origin"}},
        (64, 64, 64, 300, True),
    ),
    "Baichuan 7B": (SHAPE | {"model_type": "baichuan", "model_max_length": 64}, (64, 64, 64, 1e4, True)),
    "MPT with RoPE": (MPT | {"attn_config": {"rope": True, "rope_theta": 500}}, (64, 64, 64, 500, True)),
    "Phi-3-small": (
        SHAPE | {"model_type": "phi3small", "rope_embedding_base": 1e6, "rope_position_scale": 1.0},
        (64, 64, 64, 1e6, True),
    ),
    "Qwen 1, by its class": (
        QWEN | {"model_type": None, "architectures": ["QWenLMHeadModel"]},
        (64, 64, 16, 1e6, True),
    ),
    "its own class, with the family's keys": (OWN_CLASS | {"rope_theta": 5e5}, (64, 64, 64, 5e5, True)),
    "Kimi K2": (SHAPE | LATENT | {"model_type": "kimi_k2", "rope_theta": 5e4}, (16, 16, 64, 5e4, False)),
    "DeepSeek-OCR": (
        {"model_type": "deepseek_vl_v2", "language_config": SHAPE | {"use_mla": False, "qk_rope_head_dim": 0}},
        (64, 64, 64, 1e4, True),
    ),
}
GUESSED = {
    "a share": (ALPACA | {"partial_rotary_factor": 0.5}, (64, 32, 64, 1e4, True)),
    "keys that agree with the guess": (
        ALPACA | {"rope_freq_constant": 10000, "rope_traditional": False, "use_mrope": False, "rope_max_length": 9},
        (64, 64, 64, 1e4, True),
    ),
    "keys of another tower": (ALPACA | {"vision_rope_theta": 100}, (64, 64, 64, 1e4, True)),
    "latent attention": (ALPACA | LATENT, (16, 16, 64, 1e4, False)),
    "no model_type": (SHAPE, (64, 64, 64, 1e4, True)),
    "an unknown class": (SHAPE | {"architectures": ["LlamaesqueForCausalLM"]}, (64, 64, 64, 1e4, True)),
    "an unknown part": ({"model_type": "llava", "llm_config": ALPACA}, (64, 64, 64, 1e4, True)),
    "one size in all layers": (ALPACA | {"head_dim": [32, 32]}, (32, 32, 64, 1e4, True)),
}
# name: (the config, the argument that settles it, its value)
IN_DOUBT = {
    "Llama 3.1's params.json": (PARAMS | {"use_scaled_rope": True}, "rope_scaling", {}),
    "Mistral's YaRN": (PARAMS | {"yarn": {"factor": 16, "beta": 32}}, "rope_scaling", {}),
    "ChatGLM2-32K": (CHATGLM | {"rope_ratio": 16}, "rope_scaling", {"type": "linear", "factor": 16}),
    "DBRX": (MPT | {"model_type": "dbrx", "attn_config": {"rope_theta": 5e5}}, "base", 5e5),
    "a base": (ALPACA | {"rope_base": 1e6}, "base", 1e6),
    "a share": (ALPACA | {"rotary_percent": 0.25}, "rotary_dim", 16),
    "a pairing": (ALPACA | {"rope_interleaved": True}, "is_neox_style", False),
    "a head size": (ALPACA | {"attention_head_dim": 32}, "head_size", 32),
    "head sizes by layer": (ALPACA | {"head_sizes": [32, 64]}, "head_size", 32),
    "head counts by layer": (ALPACA | {"num_query_heads": [2, 4]}, "head_size", 32),
    "a head size by layer type": (ALPACA | {"swa_head_dim": 32}, "head_size", 32),
    "bases by layer": (ALPACA | {"rope_theta": [1e4, 1e6]}, "base", 1e6),
    "a local base": (ALPACA | {"rope_local_base_freq": 1e3}, "base", 1e3),
    "shares by layer": (ALPACA | {"partial_rotary_factors": [0.5, 1]}, "rotary_dim", 32),
    "a known class with keys of its own": (ALPACA | {"architectures": ["LlamaModel"], "rope_base": 1e6}, "base", 1e6),
    "a key size": (ALPACA | {"qk_head_dim": 32}, "head_size", 32),
    "T5's name for the head size": (ALPACA | {"d_kv": 32}, "head_size", 32),
    "its own class, with a pairing": (OWN_CLASS | {"rope_interleaved": True}, "is_neox_style", False),
    "its own class, with a share": (OWN_CLASS | {"partial_rotary_factor": 0.5}, "rotary_dim", 32),
    "a rule": (ALPACA | {"rope_scaling": {"type": "ntk", "factor": 2}}, "rope_scaling", {}),
    "a rule's key": (ALPACA | {"rope_scaling": {"type": "yarn", "factor": 2, "attn_factor": 2}}, "rope_scaling", {}),
}
WITHOUT_ROPE = {
    "Baichuan 13B": {"model_type": "baichuan", "hidden_size": 5120, "num_attention_heads": 40, "model_max_length": 64},
    "MPT": MPT | {"attn_config": {"alibi": True}},
    "Kimi Linear": SHAPE | LATENT | {"model_type": "kimi_linear", "mla_use_nope": True},
    "a switch": ALPACA | {"use_rope": False},
    "ALiBi": ALPACA | {"position_embedding": "ALIBI"},
}


@pytest.mark.parametrize("name", UNDERSTOOD)
def test_a_translated_format_gives_the_models_layer(name):
    keys, arguments = UNDERSTOOD[name]
    assert repr(RotaryEmbedding.from_config(keys)) == repr(RotaryEmbedding(*arguments))


@pytest.mark.parametrize("name", GUESSED)
def test_a_guess_is_shown_and_built_only_once_it_is_confirmed(name):
    keys, arguments = GUESSED[name]
    expected = RotaryEmbedding(*arguments)
    with pytest.raises(ConfigError, match=f"would assume {expected.extra_repr()}.* pass is_neox_style to"):
        RotaryEmbedding.from_config(keys)
    assert repr(RotaryEmbedding.from_config(keys, is_neox_style=arguments[4])) == repr(expected)


@pytest.mark.parametrize("name", IN_DOUBT)
def test_a_key_that_may_contradict_the_guess_names_the_argument_that_settles_it(name):
    keys, argument, value = IN_DOUBT[name]
    confirmed = {} if argument == "is_neox_style" else {"is_neox_style": True}
    with pytest.raises(ConfigError, match=f"pass (the layer's own as )?{argument}"):
        RotaryEmbedding.from_config(keys, **confirmed)
    layer = RotaryEmbedding.from_config(keys, **confirmed, **{argument: value})
    assert argument == "rope_scaling" or f"{argument}={value:.10g}" in repr(layer).replace("False", "0")


@pytest.mark.parametrize("name", WITHOUT_ROPE)
def test_a_model_without_rope_is_refused(name):
    with pytest.raises(ConfigError, match="no RoPE"):
        RotaryEmbedding.from_config(WITHOUT_ROPE[name], max_position=64)


def test_nomics_own_keys_outrank_the_defaults_of_transformers():
    layer = RotaryEmbedding.from_config(NOMIC | {"rotary_emb_fraction": 0.5, "rotary_emb_interleaved": True})
    assert repr(layer) == repr(RotaryEmbedding(64, 32, 64, 1e4, False))


@pytest.mark.parametrize("keys", [QWEN, NOMIC | {"rotary_scaling_factor": 2, "max_trained_positions": 16}])
def test_a_length_at_which_the_models_code_changes_the_base_is_refused(keys):
    for argument in ("max_position", "table_length"):
        with pytest.raises(ConfigError, match="beyond 16 positions"):
            RotaryEmbedding.from_config(keys, **{argument: 17})


def test_a_folder_may_hold_a_params_json(tmp_path):
    (tmp_path / "params.json").write_text(json.dumps(PARAMS))
    assert not RotaryEmbedding.from_config(tmp_path).is_neox_style


@pytest.mark.parametrize(("keys", "multiplier"), [(LATENT, 1.87385), ({}, 1)], ids=["latent", "plain"])
def test_only_latent_attention_is_taken_to_scale_its_softmax(keys, multiplier):
    yarn = {"type": "yarn", "factor": 40, "mscale": 1, "mscale_all_dim": 1}
    layer = RotaryEmbedding.from_config(ALPACA | keys | {"rope_scaling": yarn}, is_neox_style=False)
    assert layer.softmax_multiplier == pytest.approx(multiplier, abs=1e-5)
