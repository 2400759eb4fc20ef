"""Small random models of any architecture, made by shrinking its default config."""

import re

import torch
import transformers
from transformers.models.auto import modeling_auto

from engines.sweep.overrides import DERIVED, MISSING, OVERRIDES

VOCABULARY = 160
LAYERS = 4
MOST_PARAMETERS = 130_000_000
# The first of these that knows an architecture gives its class. Those that generate come first.
HEADS = ("IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "CAUSAL_LM")
# (heads, head size), tried in turn. Some configs fix a head's size in other keys, and None keeps every width.
WIDTHS = [(4, 16), (2, 128), (2, 64), None]

DEPTH = re.compile(r"(.*_)?(num_(\w+_)?layers|n_layers?|(en|de)coder_layers|depth|num_blocks|layers)")
NOT_DEPTH = re.compile(r"shared|dense|nextn|mtp|conv|feat|linear|adapter|lstm|residual")
WIDTH = re.compile(
    r"(.*_)?(hidden_size|d_model|n_embd|embed_dim|hidden_dim|embedding_size|model_dim)|dim|hidden_size_.*"
)
QUERY_HEADS = re.compile(r"(.*_)?(attention_heads|num_heads|n_heads?)")
KEY_HEADS = re.compile(r".*(key_value_heads|kv_heads)")
HEAD_SIZE = re.compile(r"((global|swa|attention|v|qk_nope|qk_rope)_)?head_dim|d_kv|kv_channels|dim_head")
LIMITS = {
    r".*(intermediate_size.*|ffn_dim|ffn_hidden_size|d_ff|n_inner|mlp_dim|lora_rank)": 32,
    r".*vocab_size.*": VOCABULARY,
    r"(.*_)?(num_(local_)?experts|routed_experts)|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_topk|moe_k|top_k_experts": 2,
    r"n_group|topk_group|first_k_dense_replace|num_dense_layers": 1,
    r"num_kv_shared_layers": 2,
    r"sliding_window(_size)?|attention_chunk_size|local_attention|attention_window_size": 6,
    r"(mamba_)?chunk_size|mamba_d_state|state_size": 16,
    r"max_position_embeddings": 4096,
    r"max_source_positions": 32,
    r"image_size": 224,
}


def model_classes():
    """The name of one class for each `model_type`."""
    tables = [getattr(modeling_auto, f"MODEL_FOR_{head}_MAPPING_NAMES") for head in HEADS]
    tables.append(modeling_auto.MODEL_MAPPING_NAMES)
    tables += [table for name, table in vars(modeling_auto).items() if re.fullmatch("MODEL_FOR_.*_NAMES", name)]
    found = {}
    for table in tables:
        for model_type, names in table.items():
            found.setdefault(model_type, names if isinstance(names, str) else names[0])
    return dict(sorted(found.items()))


def build(model_class, width):
    default = model_class.config_class()
    config = type(default).from_dict(shrunk(default.to_dict(), width))
    with torch.device("meta"):
        count = sum(
            weight.numel() for weight in model_class._from_config(config, attn_implementation="eager").parameters()
        )
    if count > MOST_PARAMETERS:
        raise MemoryError(f"{count} parameters")
    torch.manual_seed(0)
    model = model_class._from_config(config, attn_implementation="eager", dtype=torch.float32).eval()
    with torch.no_grad():  # The usual start has nearly even attention, and gates of 0 that would hide it altogether.
        for weight in filter(torch.is_floating_point, model.parameters()):
            if weight.dim() > 1 and weight.numel():
                weight.normal_(std=min(weight[0].numel(), weight.shape[-1] * 16) ** -0.5)
            else:
                weight.add_(torch.randn_like(weight), alpha=0.2)
    return model


def shrunk(keys, width):
    """A config's dict with few layers, experts and tokens, a short window, and heads of that `width`."""
    depths = {value for key, value in keys.items() if _is_depth(key, value) and value > LAYERS}
    small = {key: _shrunk_value(str(key), value, depths, width) for key, value in keys.items()}
    small = {key: MISSING.get(key) if value is None else value for key, value in small.items() if key not in DERIVED}
    if width and keys.get("num_key_value_heads") and "kv_lora_rank" not in keys:
        is_grouped = keys["num_key_value_heads"] != keys.get("num_attention_heads")
        small["num_key_value_heads"] = width[0] // 2 if is_grouped else width[0]
    if width and "qk_head_dim" in keys:
        small["qk_head_dim"] = small.get("qk_nope_head_dim", 0) + small.get("qk_rope_head_dim", 0)
    return small | OVERRIDES.get(keys.get("model_type"), {})


def _is_depth(key, value):
    return type(value) is int and DEPTH.fullmatch(str(key)) and not NOT_DEPTH.search(key)


def _shrunk_value(key, value, depths, width):
    if isinstance(value, dict):
        return value if key in ("id2label", "label2id") else shrunk(value, width)
    if isinstance(value, list | tuple):
        if key.endswith("token_id"):
            return [_shrunk_value(key, token, depths, width) for token in value]
        if key == "vision_feature_layer":
            return list(range(len(value)))
        return _one_of_each_kind(value) if len(value) in depths else value
    if type(value) is not int or value <= 0:
        return value
    if re.search("token_(id|index)$|_idx$", key) and value >= VOCABULARY:
        return VOCABULARY - 1 - value % 59  # above the tokens of the inputs
    if _is_depth(key, value):
        return min(value, LAYERS)
    for pattern, limit in LIMITS.items():
        if re.fullmatch(pattern, key):
            return min(value, limit)
    if width:
        heads, head_size = width
        for pattern, size in (
            (WIDTH, heads * head_size),
            (KEY_HEADS, heads),
            (QUERY_HEADS, heads),
            (HEAD_SIZE, head_size),
        ):
            if pattern.fullmatch(key):
                return size
    return value


def _one_of_each_kind(layers):
    kinds = [kind for at, kind in enumerate(layers) if kind not in layers[:at]]
    return [kinds[at % len(kinds)] for at in range(LAYERS)]


def towers(model):
    """The names of the model and of each sub-model with a config of its own."""
    configs = {}
    for name, part in model.named_modules():
        if isinstance(part, transformers.PreTrainedModel):
            configs.setdefault(id(part.config), name)
    return list(configs.values())
