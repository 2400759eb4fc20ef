"""Small random models of each family that the example engine runs, and what transformers makes of a prompt."""

import copy
import sys

import torch
import transformers

from support import ROOT

sys.path.append(str(ROOT / "examples"))  # as it is for `python examples/generate.py`

VOCABULARY, IMAGE = 100, 3
SMALL = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.1,
    "bos_token_id": None,
    "eos_token_id": None,
}
STRETCHED = {"factor": 8.0, "original_max_position_embeddings": 64}
DEEPSEEK = {
    "num_key_value_heads": 4,
    "q_lora_rank": 48,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 24,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 32,
    "n_routed_experts": 16,
    "n_group": 4,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "rope_scaling": STRETCHED | {"rope_type": "yarn", "mscale": 1.0, "mscale_all_dim": 1.0},
}
HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 32,
    "rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.25, "mrope_section": [3, 3, 2]},
}
# name: (model_type, keys). Caps and windows are small enough to matter.
FAMILIES = {
    "llama": (
        "llama",
        {"rope_scaling": STRETCHED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}},
    ),
    "mistral": ("mistral", {"sliding_window": 9}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 64, "tie_word_embeddings": True}),
    "gemma2": (
        "gemma2",
        {"head_dim": 64, "sliding_window": 9, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0},
    ),
    "qwen2_vl": ("qwen2_vl", {"rope_scaling": {"rope_type": "default", "mrope_section": [4, 6, 6]}}),
    "deepseek_v3": ("deepseek_v3", DEEPSEEK),
    "qwen3_5": ("qwen3_5_text", HYBRID),
    "moonlight": ("deepseek_v3", DEEPSEEK | {"q_lora_rank": None, "rope_scaling": None, "rope_interleave": False}),
}


def random_model(family):
    """With eager attention, and with norms and biases that are neither 0 nor 1."""
    model_type, keys = FAMILIES[family]
    keys, loader = copy.deepcopy(SMALL | keys), transformers.AutoModelForCausalLM
    if model_type == "qwen2_vl":
        tower = {"depth": 2, "embed_dim": 64, "num_heads": 2, "hidden_size": 128, "initializer_range": 0.1}
        keys = {"text_config": keys, "vision_config": tower, "image_token_id": IMAGE, "video_token_id": IMAGE - 1}
        loader = transformers.AutoModelForImageTextToText
    model = loader.from_config(transformers.AutoConfig.for_model(model_type, **keys), attn_implementation="eager")
    for name, weight in model.state_dict().items():
        if weight.dim() == 1:
            weight += 0.2 * torch.randn_like(weight) - 4 * name.endswith("A_log")  # so that a state lasts
    return model.eval()


def random_tokens(count):
    return torch.randint(IMAGE + 1, VOCABULARY, (count,)).tolist()


def greedy(model, prompt, count, **images):
    """transformers' answer, and the logits that each of its tokens was chosen from."""
    tokens = torch.tensor([prompt], device=model.device)
    if images:
        images = {name: each.to(model.device) for name, each in images.items()} | {
            "mm_token_type_ids": (tokens == IMAGE).int()
        }
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    result = model.generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=count, **options, **images)
    return result.sequences[0, len(prompt) :].tolist(), torch.cat(result.logits)
