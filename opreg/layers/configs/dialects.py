"""Configs of models that bring their own code, put into transformers' words."""

from collections.abc import Callable, Mapping

from pydantic import BaseModel

from opreg.core.errors import ConfigError, quoted
from opreg.layers.fields import Keys, NoRopeError, Positive, stated, validated

OLDER_NAMES = {
    "hidden_size": ("n_embd",),
    "num_attention_heads": ("n_head",),
    "max_position_embeddings": ("n_positions",),
    "rope_theta": ("rotary_emb_base", "global_rope_theta", "rope_embedding_base"),
    "rope_local_base_freq": ("local_rope_theta", "swa_rope_theta"),
    "partial_rotary_factor": ("rotary_pct", "rope_pct", "rotary_emb_fraction"),
}
# These count only if the key is missing: some files have both, with different meanings.
STAND_INS = {
    "hidden_size": ("d_model",),
    "num_attention_heads": ("n_heads",),
    "num_key_value_heads": ("n_kv_heads",),
    "max_position_embeddings": ("max_seq_len", "max_sequence_length", "seq_length", "model_max_length"),
}


class _Numbers(BaseModel):
    """The keys that the dialects compute with."""

    rope_ratio: Positive = 1
    rope_position_scale: Positive = 1


def with_current_names(keys: Keys) -> Keys:
    keys = dict(keys)
    for name, older_names in OLDER_NAMES.items():
        for older in filter(keys.__contains__, older_names):
            if keys.setdefault(name, keys[older]) != keys[older]:
                raise ConfigError(
                    f"{name} is {quoted(keys[name])}, but its older name {older} has {quoted(keys[older])}"
                )
    for name, stand_ins in STAND_INS.items():
        for other in filter(keys.__contains__, stand_ins):
            keys.setdefault(name, keys[other])
    return keys


def translated(keys: Keys) -> Keys | None:
    """None if `keys` are in none of the dialects."""
    model_type = str(keys.get("model_type", ""))
    dialect = DIALECTS.get(model_type)
    if model_type in ("", "transformer") and {"dim", "n_heads"} <= keys.keys():
        dialect = _params_json
    elif model_type == "nomic_bert" and "n_embd" in keys:
        dialect = _nomic
    elif model_type.startswith("deepseek") and keys.get("use_mla") is False:
        dialect = _without_latent_attention
    if dialect is None:
        return None
    return with_current_names(stated({"model_type": model_type, "own_pairing": "neox"} | dialect(dict(keys))))


def _params_json(keys: Keys) -> Keys:
    """Meta's and Mistral's own format. Converting it for transformers reorders the weights' channels."""
    return {"hidden_size": keys["dim"], "own_pairing": "gptj"} | keys


def _chatglm(keys: Keys) -> Keys:
    """ChatGLM 2 and 3, and GLM-4 before transformers had it."""
    if keys.get("position_encoding_2d"):
        raise ConfigError("position_encoding_2d is set: the first ChatGLM gives each token two positions")
    ratio = validated(_Numbers, keys).rope_ratio
    if ratio != 16:  # ChatGLM2-6B-32K divides the positions by its 16, so that one is left unread
        keys.pop("rope_ratio", None)
        keys.setdefault("rope_theta", 10000 * ratio)
    pairing = "gptj" if keys.pop("original_rope", True) else "neox"
    return {"head_dim": keys.get("kv_channels"), "partial_rotary_factor": 0.5, "own_pairing": pairing} | keys


def _qwen(keys: Keys) -> Keys:
    """The first Qwen raises its base in steps, once a sequence is longer than seq_length."""
    if keys.pop("use_dynamic_ntk", False):
        keys["unscaled_length"] = keys.get("seq_length", keys.get("max_position_embeddings"))
    return {"head_dim": keys.get("kv_channels")} | keys


def _internlm(keys: Keys) -> Keys:
    if not isinstance(keys.get("rotary"), Mapping):
        return keys
    rotary = keys.pop("rotary")
    if rotary.get("type") == "dynamic":
        keys.setdefault("rope_scaling", {"rope_type": "dynamic", "factor": rotary.get("scaling_factor", 1.0)})
    return {"rope_theta": rotary.get("base")} | keys


def _baichuan(keys: Keys) -> Keys:
    """The 13B models have ALiBi. Their files differ from the 7B's in their sizes and in lacking a longest position."""
    if keys.get("hidden_size") == 5120 or ("model_max_length" in keys and "max_position_embeddings" not in keys):
        raise NoRopeError("this is the config of a 13B Baichuan, which has ALiBi and no RoPE")
    return keys


def _mpt(keys: Keys) -> Keys:
    attention = keys.pop("attn_config", None)
    if not isinstance(attention, Mapping) or not attention.get("rope"):
        raise NoRopeError("attn_config.rope is not set, so the model has no RoPE")
    variant = attention.get(f"rope_{attention.get('rope_impl', 'dail')}_config")
    kind = variant.get("type") if isinstance(variant, Mapping) else None
    return {"rope_theta": attention.get("rope_theta"), "rope_type": kind} | keys


def _nomic(keys: Keys) -> Keys:
    """nomic's own code. transformers' class reads none of these names, and has the first model's values."""
    if "max_position_embeddings" in keys:
        keys.pop("n_positions", None)
    if keys.pop("rotary_scaling_factor", None):
        keys["unscaled_length"] = keys.get("max_trained_positions", 2048)
    if keys.get("rotary_emb_fraction") == 0:
        raise NoRopeError("rotary_emb_fraction is 0, so the model has no RoPE")
    if not keys.keys() & {"rope_theta", "rotary_emb_base"}:
        keys["rope_theta"] = 1000
    return keys | {"own_pairing": "gptj" if keys.get("rotary_emb_interleaved") else "neox"}


def _phi3small(keys: Keys) -> Keys:
    scale = validated(_Numbers, keys).rope_position_scale
    keys.pop("rope_position_scale", None)
    if scale != 1:
        keys.setdefault("rope_scaling", {"rope_type": "linear", "factor": 1 / scale})
    return keys


def _without_latent_attention(keys: Keys) -> Keys:
    """DeepSeek-VL2's smallest model and DeepSeek-OCR have Llama's attention, but DeepSeek-V2's keys."""
    return keys | {"qk_rope_head_dim": None}


DIALECTS: dict[str, Callable[[Keys], Keys]] = {
    "baichuan": _baichuan,
    "chatglm": _chatglm,
    "internlm": _internlm,
    "moss": lambda keys: keys | {"own_pairing": "gptj"},  # a CodeGen
    "mpt": _mpt,
    "phi3small": _phi3small,
    "qwen": _qwen,
}
