"""Small random checkpoints with real models' heads, since vLLM's own kernels take no others."""

import copy

import tokenizers
import torch
import transformers

# vLLM then reports nothing, downloads nothing and listens only to this machine.
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
VOCABULARY = 512
SMALL = {
    "vocab_size": VOCABULARY,
    "hidden_size": 512,
    "intermediate_size": 768,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "initializer_range": 0.05,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
STRETCHED = {"factor": 8.0, "original_max_position_embeddings": 128}
LLAMA_3 = STRETCHED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
# name: (model_type, keys). Caps and windows are small enough to matter.
FAMILIES = {
    "llama": ("llama", {"rope_scaling": LLAMA_3}),  # vLLM runs transformers' code for it, with transformers' RoPE
    "qwen3": ("qwen3", {"rope_scaling": LLAMA_3}),
    "wide": ("qwen3", {"num_attention_heads": 16, "num_key_value_heads": 8}),  # so that shared prefixes pay
    "gemma2": ("gemma2", {"head_dim": 128, "sliding_window": 48, "attn_logit_softcapping": 2.0}),
    "qwen2_vl": ("qwen2_vl", {"rope_scaling": {"rope_type": "default", "mrope_section": [16, 24, 24]}}),
    # vLLM's Qwen2-VL imports torchvision. This has its MRoPE, which on text equals the RoPE that transformers runs.
    "mrope": ("qwen3", {"rope_scaling": {"rope_type": "default", "mrope_section": [16, 24, 24]}}),
    "deepseek": (
        "deepseek_v3",
        {
            "num_attention_heads": 16,
            "num_key_value_heads": 16,
            "q_lora_rank": 256,
            "first_k_dense_replace": 2,
            "rope_scaling": STRETCHED | {"rope_type": "yarn", "mscale": 1.0, "mscale_all_dim": 1.0},
        },
    ),
    "qwen3_5": (
        "qwen3_5_text",
        {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2, "linear_num_value_heads": 4},
    ),
    "bloom": ("bloom", {}),  # ALiBi
    "pangu": ("llama", {"is_causal": False}),  # an encoder that vLLM builds from its decoders' class of attention
    "modernbert": ("modernbert", {"local_attention": 32, "cls_token_id": 1, "sep_token_id": 2}),  # an encoder
}
ENCODERS = "modernbert", "pangu"
NEED_THE_ENGINE = "qwen2_vl", "qwen3_5"  # vLLM's code for them imports torchvision, or its own Triton kernels
LOADERS = {"qwen2_vl": transformers.AutoModelForImageTextToText, "modernbert": transformers.AutoModel}


def save(family, folder):
    """Returns the model too. Its norms and biases are neither 0 nor 1."""
    torch.manual_seed(0)
    model_type, keys = FAMILIES[family]
    keys = copy.deepcopy(SMALL | keys)
    if family in ("bloom", "modernbert"):
        del keys["num_key_value_heads"]
    if family == "qwen2_vl":
        tower = {"depth": 1, "embed_dim": 128, "num_heads": 2, "hidden_size": 512}
        keys = {"text_config": keys, "vision_config": tower, "image_token_id": 3, "video_token_id": 4}
    loader = LOADERS.get(family, transformers.AutoModelForCausalLM)
    model = loader.from_config(transformers.AutoConfig.for_model(model_type, **keys), attn_implementation="eager")
    for weight in model.state_dict().values():
        if weight.dim() == 1:
            weight += 0.2 * torch.randn_like(weight)
    model.save_pretrained(folder)
    if family in ENCODERS:  # vLLM's pooling needs one, even for prompts of tokens
        words = tokenizers.models.WordLevel({str(token): token for token in range(VOCABULARY)}, unk_token="0")
        transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words)).save_pretrained(folder)
    return model.eval()


def engine_options(family):
    pooling = {"runner": "pooling", "skip_tokenizer_init": False}
    return {"dtype": "float16", "max_model_len": 1024, "skip_tokenizer_init": True} | {
        "gemma2": {"dtype": "bfloat16"},  # vLLM refuses float16
        # FlashInfer's prefill takes minutes to build.
        "qwen3_5": {"dtype": "bfloat16", "additional_config": {"gdn_prefill_backend": "triton"}},
        "qwen2_vl": {"language_model_only": True},
        "modernbert": pooling,
        "pangu": pooling | {"convert": "embed", "hf_overrides": {"architectures": ["PanguEmbeddedForCausalLM"]}},
    }.get(family, {})
