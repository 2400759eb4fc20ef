"""What shrinking a config by the names of its keys does not get right."""

# For keys that a default config leaves at None although its model needs them.
MISSING = {
    "pad_token_id": 0,
    "vocab_size": 160,
    "vocabulary_map": {"<image>": 150, "IMGIMGAAZ": 151, "<|extra_200|>": 152},
    "num_experts": 4,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "top_k_experts": 2,
    "moe_intermediate_size": 32,
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 128,
    "indexer_budget": 8,
    "indexer_compress_ratio": 2,
}
# Keys that the config works out anew.
DERIVED = ("per_layer_config", "out_features", "out_indices", "stage_names", "attention_hidden_size", "mamba_headdim")

_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16}
_SIZED_HEADS = {"head_dim": 16}
_QWEN4 = {"indexer_kv_heads": 1, "ngram_vocab_size_base": 128}
# By model_type, at any depth of a config. They suit the first of the widths.
OVERRIDES = {
    "bailing_hybrid": {"num_expert_group": 1},
    "bamba": _MAMBA | {"attn_layer_indices": [1, 3]},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}, "num_key_value_heads": 2},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse"] * 2},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1},
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 128},
    "flaubert": {"emb_dim": 64},
    "granitemoehybrid": _MAMBA | {"layer_types": ["mamba", "attention"] * 2},
    "hrm_text": {"num_layers_per_stack": 1, "H_cycles": 2, "L_cycles": 1, "L_bp_cycles": [1]},
    "hunyuan_v1_dense": _SIZED_HEADS,
    "hunyuan_v1_moe": _SIZED_HEADS,
    "hunyuan_vl_text": _SIZED_HEADS,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"index_layers": [1], "kv_source_layers": [0, 1, 2, 3], "index_pool_size": 2048},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8, "head_dim": 16, "n_groups": 1},
    "mimi": {"upsample_groups": 64, "num_filters": 4, "codebook_size": 16},
    "ministral": _SIZED_HEADS,
    "mistral4": {"head_dim": 32},
    "moonshine_streaming": {"num_key_value_heads": 4},
    "nemotron": {"num_key_value_heads": 2},
    "nemotron_h": {"mamba_num_heads": 8},
    "qwen4_exp_text": _QWEN4,
    "qwen4_moe_text": _QWEN4,
    "qwen4_text": _QWEN4,
    "reformer": {"is_decoder": True},
    "swin": {"embed_dim": 24},
    "donut-swin": {"embed_dim": 24},
    "xlm": {"emb_dim": 64},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attention_head_dim": 32, "layers_block_type": ["linear_attention", "hybrid"] * 2},
    "zamba2": {"attention_head_dim": 32, "hybrid_layer_ids": [1, 3]},
}
