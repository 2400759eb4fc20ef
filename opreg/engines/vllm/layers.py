"""vLLM's layers that do not go through its IR. Importing this replaces them.

vLLM finds a replacement by the name of the class, so subclasses with a rotation of their own keep it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers import activation, layernorm
from vllm.model_executor.layers.rotary_embedding import deepseek_scaling_rope, mrope, phi3_long_rope_scaled_rope

from opreg.runtime import operators

Pair = tuple[Tensor, Tensor | None]


class Replacement:
    """vLLM calls `dispatch_forward` once, as it builds the layer."""

    forward_opreg: Callable[..., Any]

    def is_preferred(self) -> bool:
        return True

    def dispatch_forward(self, compile_native: bool) -> Any:
        return self.forward_opreg if self.is_preferred() else super().dispatch_forward(compile_native)  # type: ignore[misc]


class Gate(Replacement):
    def is_preferred(self) -> bool:
        """vLLM fuses its own gate with the quantisation that follows it."""
        return get_current_vllm_config().quant_config is None


@activation.SiluAndMul.register_oot
class SiluAndMul(Gate, activation.SiluAndMul):
    def forward_opreg(self, x: Tensor) -> Tensor:
        return operators.act_and_mul(x, "silu")


@activation.GeluAndMul.register_oot
class GeluAndMul(Gate, activation.GeluAndMul):
    def forward_opreg(self, x: Tensor) -> Tensor:
        return operators.act_and_mul(x, "gelu_tanh" if self.approximate == "tanh" else "gelu")


@layernorm.GemmaRMSNorm.register_oot
class GemmaRMSNorm(Replacement, layernorm.GemmaRMSNorm):
    """vLLM's own adds 1 to the weights in every call."""

    def forward_opreg(self, x: Tensor, residual: Tensor | None = None) -> Any:
        if self.weight.dtype != x.dtype or (residual is not None and residual.dtype != x.dtype):
            return self.forward_native(x, residual)
        if residual is None:
            return operators.rms_norm(x, self.weight.data, self.variance_epsilon, weight_offset=1.0)
        return operators.add_rms_norm(x, residual, self.weight.data, self.variance_epsilon, weight_offset=1.0)


class Rotation(Replacement):
    rope_is_inplace = False  # or DeepSeek's indexer would ignore the results
    head_size: int
    is_neox_style: bool
    cos_sin_cache: Tensor
    _match_cos_sin_cache_dtype: Callable[[Tensor], Tensor]

    def table_for(self, query: Tensor) -> Tensor:
        """One in float32 keeps its precision."""
        table = self.cos_sin_cache
        is_usable = table.device == query.device and table.dtype == torch.float32
        return table if is_usable else self._match_cos_sin_cache_dtype(query)

    def forward_opreg(
        self, positions: Tensor, query: Tensor, key: Tensor | None = None, offsets: Tensor | None = None
    ) -> Pair:
        rows = positions if offsets is None else positions + offsets
        return operators.rope(rows, query, key, self.head_size, self.table_for(query), self.is_neox_style)


@deepseek_scaling_rope.DeepseekScalingRotaryEmbedding.register_oot
class DeepseekScalingRotaryEmbedding(Rotation, deepseek_scaling_rope.DeepseekScalingRotaryEmbedding):
    pass


@mrope.MRotaryEmbedding.register_oot
class MRotaryEmbedding(Rotation, mrope.MRotaryEmbedding):
    def forward_opreg(
        self, positions: Tensor, query: Tensor, key: Tensor | None = None, offsets: Tensor | None = None
    ) -> Pair:
        """vLLM's own ignores `offsets` too."""
        if positions.dim() == 1:
            return super().forward_opreg(positions, query, key)
        table = self.table_for(query)
        axes = {"sections": self.mrope_section, "interleaved": self.mrope_interleaved}
        return operators.mrope(positions, query, key, self.head_size, table, self.is_neox_style, **axes)


def _long_rope(
    self: Any, positions: Tensor, query: Tensor, key: Tensor | None = None, offsets: Tensor | None = None
) -> Pair:
    """The table holds the short rows, then the long ones."""
    table = self.long_short_cos_sin_cache[self.original_max_position_embeddings if self.use_long_rope else 0 :]
    return operators.rope(positions if offsets is None else positions + offsets, query, key, self.head_size, table)


# A plain module, which vLLM offers no way to replace.
phi3_long_rope_scaled_rope.Phi3LongRoPEScaledRotaryEmbedding.forward = _long_rope
