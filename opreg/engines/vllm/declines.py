"""What is left to vLLM: each function returns a reason, or None if opreg serves.

opreg serves only what it is known to compute as vLLM does, and never in place of a fused kernel.
"""

import inspect
import traceback
from dataclasses import dataclass
from typing import Any

import torch
from vllm.config import get_current_vllm_config_or_none

from opreg.core.errors import NoBackendError
from opreg.runtime.dispatch.state import state
from opreg.runtime.operators import registry

# The models of this package fuse layers by hand, and test which backend they have. Qwen3.5's does not test it.
SPECIALISED, EXEMPT = "vllm.models.", "vllm.models.qwen3_5"

# Any other layer that asks for a backend may derive its own from it, or read its metadata.
LAYERS = {
    "vllm.model_executor.layers.attention." + name
    for name in (
        "attention.Attention",
        "chunked_local_attention.ChunkedLocalAttention",
        "cross_attention.CrossAttention",
        "encoder_only_attention.EncoderOnlyAttention",
        "mla_attention.MLAAttention",
        "prefill_prefix_lm_attention.PrefillPrefixLMAttention",
    )
}
# The arguments of those layers that our backends obey, or that do not concern a backend.
ARGUMENTS = {
    *("num_heads", "num_kv_heads", "head_size", "head_size_v", "scale", "attn_type", "query_pre_quantized"),
    *("alibi_slopes", "logits_soft_cap", "sinks", "per_layer_sliding_window", "attention_chunk_size"),
    *("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim", "kv_b_proj"),
    *("self", "prefix", "cache_config", "quant_config", "kv_sharing_target_layer_name"),
    *("mm_prefix_clamp_sliding_window", "shardq_eligible"),  # these act only with features that the backends decline
}


@dataclass(frozen=True)
class Construction:
    """A module whose constructor is running."""

    module: Any
    arguments: dict[str, Any]

    @property
    def name(self) -> str:
        return f"{type(self.module).__module__}.{type(self.module).__name__}"


def constructions() -> list[Construction]:
    """The innermost comes first. vLLM does not tell a platform which layer asks, so this reads it from the stack."""
    found = []
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code.co_name == "__init__" and isinstance(frame.f_locals.get("self"), torch.nn.Module):
            names, _, keywords, values = inspect.getargvalues(frame)
            arguments = {name: values.get(name) for name in names} | values.get(keywords or "", {})
            found.append(Construction(values["self"], arguments))
    return found


def model(config: Any) -> str | None:
    sources = [each.name for each in constructions()]
    if config and (settings := config.model_config):
        sources.append(getattr(settings.registry.models.get(settings.architecture), "module_name", ""))
    if any(source.startswith(SPECIALISED) and not source.startswith(EXEMPT) for source in sources):
        return "vLLM has specialised kernels for this model"
    if config and config.compilation_config.dynamic_shapes_config.type == "unbacked":
        return "opreg compares sizes, which unbacked dynamic shapes do not allow"
    return None


def passes(config: Any, *names: str) -> str | None:
    """The patterns of vLLM's compiler passes find a kernel of ours only behind vLLM's IR."""
    enabled = (name for name in names if config and getattr(config.compilation_config.pass_config, name))
    return next((f"the pass {name} fuses vLLM's own" for name in enabled), None)


def before_quantisation(config: Any) -> str | None:
    return None if config.quant_config is None else "in a quantised model, vLLM fuses its own with the quantisation"


def any_attention(capability: Any) -> str | None:
    config = get_current_vllm_config_or_none()
    if config and (version := config.attention_config.flash_attn_version):
        return f"the config asks for FlashAttention {version}"
    return model(config) or _layer() or passes(config, "fuse_attn_quant") or _slower(capability)


def _layer() -> str | None:
    for layer in constructions()[:1]:
        if layer.name not in LAYERS:
            return f"{type(layer.module).__name__} is no layer that opreg knows"
        for name, value in layer.arguments.items():
            is_unset = value is None or value is False or (name == "chunk_lookback" and value == -1)
            if name not in ARGUMENTS and not is_unset:
                return f"the layer has {name}"
    return None


def _slower(capability: Any) -> str | None:
    """Where vLLM's attention is faster than ours, ours serves only a user who prefers one of its backends."""
    device = torch.device("cuda")
    if state.policy().on(device)["prefer"]:
        return None
    if capability.major in (10, 11):
        return "on Blackwell, vLLM's kernels use tensor cores that ours do not; to use ours, set OPREG_PREFER=cuda"
    if not torch.cuda.is_available():
        return None
    try:
        registry.get("paged_attention", backend="cuda", device=device)
    except NoBackendError as error:
        return str(error)
    return None
