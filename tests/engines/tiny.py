"""Tiny models on eager and on opreg, and padded batches for them."""

import copy

import pytest
import torch

import opreg

transformers = pytest.importorskip("transformers")

TINY = {
    "vocab_size": 100,
    "hidden_size": 128,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
VISION = {"depth": 1, "embed_dim": 32, "hidden_size": 128, "num_heads": 2, "patch_size": 2}
MODELS = {
    "llama": TINY,
    "gemma2": TINY | {"head_dim": 32, "sliding_window": 6, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 9},
    "mistral": TINY | {"head_dim": 32, "sliding_window": 6},
    "qwen3": TINY | {"head_dim": 64},
    "gpt_oss": TINY | {"head_dim": 32, "sliding_window": 6, "num_local_experts": 2, "num_experts_per_tok": 1},
    "qwen2_vl": {
        "text_config": TINY | {"rope_parameters": {"rope_type": "default", "mrope_section": [4, 6, 6]}},
        "vision_config": VISION,
        "image_token_id": 99,
        "vision_start_token_id": 98,
    },
}
# Not put through every test, but each is hard to pack in its own way.
OTHERS = {
    "stablelm": TINY,  # hands no keyword to its attention
    "gpt2": TINY | {"attn_pdrop": 0.0},
    "lfm2": TINY | {"layer_types": ["conv", "full_attention"]},
    "llama4_text": TINY
    | {"head_dim": 32, "intermediate_size_mlp": 8, "num_local_experts": 2, "attention_chunk_size": 4}
    | {"no_rope_layers": [1, 0], "attn_temperature_tuning": True, "floor_scale": 2, "attn_scale": 1.0},
}
_DELTA = TINY | {"layer_types": ["linear_attention", "full_attention"], "head_dim": 32}
_DELTA |= {
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_EXPERTS = {
    "num_experts": 2,
    "num_experts_per_tok": 1,
    "moe_intermediate_size": 8,
    "shared_expert_intermediate_size": 8,
}
HYBRIDS = {
    "qwen3_5_text": _DELTA,
    "qwen3_5_moe_text": _DELTA | _EXPERTS,
    "qwen3_next": _DELTA | _EXPERTS,
    "qwen3_5": {
        "text_config": _DELTA,
        "vision_config": VISION | {"hidden_size": 32, "out_hidden_size": 128, "intermediate_size": 8},
        "image_token_id": 99,
        "vision_start_token_id": 98,
    },
    "kimi_linear": TINY
    | {"layer_types": ["linear_attention", "full_attention"], "mlp_layer_types": ["dense", "dense"]}
    | {"num_key_value_heads": 4, "linear_num_heads": 2, "linear_head_dim": 32, "kv_lora_rank": 16}
    | {"qk_nope_head_dim": 16, "qk_rope_head_dim": 16, "v_head_dim": 32},
}
TOKENS, LENGTHS = torch.tensor([[8, 3, 21, 8, 3, 21, 40, 8, 3]]), [3, 6]
_BOUNDS, _POSITIONS = {"cu_seq_lens_q": torch.tensor([0, 3, 9])}, {"position_ids": torch.tensor([[0, 1, 2, *range(6)]])}
PACKINGS = {
    "bounds": _BOUNDS,
    "positions": _POSITIONS,
    "both": _BOUNDS | _POSITIONS,
    "positions, no cache": _POSITIONS | {"use_cache": False},
}


def alone(model, tokens=TOKENS):
    """The first output for each sequence of `PACKINGS`, laid end to end."""
    return torch.cat([model(each)[0] for each in tokens.split(LENGTHS, dim=1)], dim=1)


def pair(model_type, device="cpu", **keys):
    config = transformers.AutoConfig.for_model(
        model_type, **copy.deepcopy((MODELS | OTHERS | HYBRIDS)[model_type]) | keys
    )
    has_tower = hasattr(config, "vision_config")
    kind = transformers.AutoModelForImageTextToText if has_tower else transformers.AutoModelForCausalLM
    eager = kind.from_config(config, attn_implementation="eager").to(device).eval()
    return eager, opreg.transformers.apply(copy.deepcopy(eager))


def gemma3_pair():
    """An image is four tokens of 99."""
    vision = {"hidden_size": 64, "intermediate_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1}
    config = transformers.Gemma3Config(
        text_config=TINY
        | {"head_dim": 32, "sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]},
        vision_config=vision | {"image_size": 8, "patch_size": 4},
        mm_tokens_per_image=4,
        image_token_index=99,
    )
    eager = transformers.Gemma3ForConditionalGeneration._from_config(config, attn_implementation="eager").eval()
    torch.nn.init.normal_(eager.model.multi_modal_projector.mm_input_projection_weight)
    return eager, opreg.transformers.apply(copy.deepcopy(eager))


def batch(padding, device="cpu"):
    mask = torch.ones(3, 11, dtype=torch.long)
    for row, pads in enumerate([0, 4, 9] if padding else []):
        first = {"left": 0, "middle": 1, "right": 11 - pads}[padding]
        mask[row, first : first + pads] = 0
    return {"input_ids": (torch.randint(2, 90, (3, 11)) * mask).to(device), "attention_mask": mask.to(device)}


def add_plain_backend():
    """For a scratch registry: a backend that has only `attention`, and no `key_range`."""
    on_torch = opreg.registry.get("attention", backend="torch")

    @opreg.registry.implement("attention", backend="plain", devices=["cpu"], features=["strided"])
    def plain(
        query, key, value, *, causal=False, window=None, scale=None, soft_cap=None, cu_seqlens_q=None, cu_seqlens_k=None
    ):
        bounds = {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
        return on_torch(query, key, value, causal=causal, window=window, scale=scale, soft_cap=soft_cap, **bounds)


def assert_same(models, run):
    """`run(model)` gives on the second model what it gives on the first."""
    with torch.no_grad():
        expected, actual = (run(model) for model in models)
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)
