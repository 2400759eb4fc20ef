"""vLLM's layers that do not go through its IR. Importing this gives them opreg's kernels.

They keep their classes and names, because models and compiler passes test those before they fuse a layer. Only the
method that `dispatch_forward` picks is ours. It calls vLLM's for any input that the operator does not take.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.activation import GeluAndMul, SiluAndMul
from vllm.model_executor.layers.layernorm import GemmaRMSNorm
from vllm.model_executor.layers.rotary_embedding.deepseek_scaling_rope import DeepseekScalingRotaryEmbedding
from vllm.model_executor.layers.rotary_embedding.mrope import MRotaryEmbedding
from vllm.model_executor.layers.rotary_embedding.phi3_long_rope_scaled_rope import Phi3LongRoPEScaledRotaryEmbedding
from vllm.v1.attention import selector as decode_selector
from vllm.v1.attention.backends.mla.prefill import selector as prefill_selector

from opreg.engines.vllm import declines, kernels, takes
from opreg.runtime import operators

Forward = Callable[..., Any]


def serves(layer: Any, decline: Callable[[Any], str | None], **attributes: object) -> Callable[[Forward], Forward]:
    """Makes a function the forward pass of the class `layer`, but not of a subclass, which may differ."""
    dispatch_own = layer.dispatch_forward

    def install(forward: Forward) -> Forward:
        def dispatch_forward(self: Any, compile_native: bool) -> Any:
            own, config = dispatch_own(self, compile_native), get_current_vllm_config()
            is_named = {f"+{layer.name}", f"-{layer.name}"} & set(config.compilation_config.custom_ops)
            if type(self) is not layer or is_named or not takes(layer.__name__, decline(config)):
                return own
            vars(self).update(attributes, forward_vllm=own)
            return getattr(self, forward.__name__)

        setattr(layer, forward.__name__, forward)
        layer.dispatch_forward = dispatch_forward
        return forward

    return install


def _declines_gate(config: Any) -> str | None:
    return declines.model(config) or declines.before_quantisation(config)


@serves(SiluAndMul, _declines_gate)
def forward_silu(self: Any, x: Tensor) -> Tensor:
    return operators.act_and_mul(x, "silu")


@serves(GeluAndMul, _declines_gate)
def forward_gelu(self: Any, x: Tensor) -> Tensor:
    return operators.act_and_mul(x, "gelu_tanh" if self.approximate == "tanh" else "gelu")


def _declines_gemma_norm(config: Any) -> str | None:
    fusions = declines.passes(config, "fuse_allreduce_rms", "enable_qk_norm_rope_fusion")
    if decline := kernels.declines_norms(config) or fusions:
        return decline
    if config.parallel_config.tensor_parallel_size > 1:
        return "vLLM fuses its own with the all-reduce"
    priority = config.kernel_config.ir_op_priority
    if any(providers[:1] != [kernels.PROVIDER] for providers in (priority.rms_norm, priority.fused_add_rms_norm)):
        return "the config names another provider for the norms"
    return None


@serves(GemmaRMSNorm, _declines_gemma_norm)
def forward_gemma_norm(self: Any, x: Tensor, residual: Tensor | None = None) -> Any:
    """vLLM's own adds 1 to the weights in every call."""
    weight, eps = self.weight.data, self.variance_epsilon
    if residual is None and kernels.takes_norm(x, weight, eps):
        return operators.rms_norm(x, weight, eps, weight_offset=1.0)
    if residual is not None and kernels.takes_added_norm(x, residual, weight, eps):
        return operators.add_rms_norm(x, residual, weight, eps, weight_offset=1.0)
    return self.forward_vllm(x, residual)


def _declines_yarn(config: Any) -> str | None:
    return kernels.declines_rope(config) or declines.passes(config, "fuse_rope_kvcache_cat_mla")


def _takes_rope(self: Any, positions: Tensor, query: Tensor, key: Tensor | None, table: Tensor) -> bool:
    return key is not None and kernels.takes_pair(positions, query, key, self.head_size, table, True)


# Without `rope_is_inplace=False`, DeepSeek's indexer would ignore the results.
@serves(DeepseekScalingRotaryEmbedding, _declines_yarn, rope_is_inplace=False)
def forward_yarn(
    self: Any, positions: Tensor, query: Tensor, key: Tensor | None = None, offsets: Tensor | None = None
) -> Any:
    rows = positions if offsets is None else positions + offsets
    if _takes_rope(self, rows, query, key, self.cos_sin_cache):
        return operators.rope(rows, query, key, self.head_size, self.cos_sin_cache, self.is_neox_style)
    return self.forward_vllm(positions, query, key, offsets)


@serves(MRotaryEmbedding, kernels.declines_rope, rope_is_inplace=False)
def forward_mrope(
    self: Any, positions: Tensor, query: Tensor, key: Tensor | None = None, offsets: Tensor | None = None
) -> Any:
    """vLLM's own ignores `offsets` too."""
    table, sections = self.cos_sin_cache, self.mrope_section
    arguments = positions, query, key, self.head_size, table, self.is_neox_style
    if positions.dim() == 1 and _takes_rope(self, positions, query, key, table):
        return operators.rope(*arguments)
    has_three_axes = positions.dim() == 2 and len(positions) == len(sections or ()) == 3
    if has_three_axes and _takes_rope(self, positions[0], query, key, table):
        return operators.mrope(*arguments, sections=sections, interleaved=self.mrope_interleaved)
    return self.forward_vllm(positions, query, key, offsets)


def forward_long_rope(
    self: Any, positions: Tensor, query: Tensor, key: Tensor | None = None, offsets: Tensor | None = None
) -> Any:
    """The table holds the short rows, then the long ones."""
    table = self.long_short_cos_sin_cache[self.original_max_position_embeddings if self.use_long_rope else 0 :]
    rows = positions if offsets is None else positions + offsets
    if query.dim() == 2 and table.dtype == query.dtype and _takes_rope(self, rows, query, key, table):
        return operators.rope(rows, query, key, self.head_size, table)
    return self.forward_vllm(positions, query, key, offsets)


# A plain module, with no `dispatch_forward`. No pass fuses it.
Phi3LongRoPEScaledRotaryEmbedding.forward_vllm = Phi3LongRoPEScaledRotaryEmbedding.forward
Phi3LongRoPEScaledRotaryEmbedding.forward = forward_long_rope

# vLLM keeps a choice of backend for all layers of the same sizes, but the platform's depends on the layer that asks.
_uncached = lru_cache(maxsize=0)
decode_selector._cached_get_attn_backend = _uncached(decode_selector._cached_get_attn_backend.__wrapped__)
prefill_selector._auto_select_mla_prefill_backend = _uncached(
    prefill_selector._auto_select_mla_prefill_backend.__wrapped__
)
