"""Qwen3.5's text model: three layers of four have the gated delta rule in place of attention."""

from typing import Any

import torch
from torch import Tensor

import opreg

from ..layers import MLP, Cache, Layer, Linear, RMSNorm, Step
from .llama import Attention, Llama


class GatedAttention(Attention):
    """Each query head is followed by a gate for its result."""

    def __init__(self, source: Any, rope: opreg.RotaryEmbedding) -> None:
        super().__init__(source, rope)
        self.heads[0] *= 2
        self.weight_offset = 1.0

    def __call__(self, x: Tensor, step: Step, cache: Cache) -> Tensor:
        both, k, v = self.project(x)
        heads = self.attend(both[:, ::2], k, v, step, cache)
        return self.out((heads * both[:, 1::2].sigmoid()).flatten(1))


class DeltaNet:
    """Three launches between two matrix products: the convolution, the rule with its gates, and the gated norm."""

    def __init__(self, source: Any) -> None:
        if source.activation not in ("silu", "swish"):
            raise ValueError(f"its convolution's activation is {source.activation}, not silu")
        parts = source.in_proj_qkv, source.in_proj_z, source.in_proj_a, source.in_proj_b
        self.project, self.widths = Linear(*parts), [part.out_features for part in parts]
        self.qkv_widths = [source.key_dim, source.key_dim, source.value_dim]
        self.key_shape = source.num_k_heads, source.head_k_dim
        self.value_shape = source.num_v_heads, source.head_v_dim
        self.conv_weight = source.conv1d.weight.data[:, 0]
        self.a_log, self.dt_bias = source.A_log.data.float(), source.dt_bias.data
        self.norm, self.out = RMSNorm.of(source.norm), Linear(source.out_proj)

    def __call__(self, x: Tensor, step: Step, cache: Cache) -> Tensor:
        assert step.states
        (inputs, state), (qkv, z, a, b) = cache, self.project(x).split(self.widths, dim=1)
        q, k, v = opreg.causal_conv1d(qkv, self.conv_weight, inputs, step.states).split(self.qkv_widths, dim=1)
        heads = opreg.gated_delta_rule(
            q.unflatten(1, self.key_shape), k.unflatten(1, self.key_shape), v.unflatten(1, self.value_shape),
            a, b, state, step.states, a_log=self.a_log, dt_bias=self.dt_bias, sigmoid_beta=True,
        )  # fmt: skip
        normed = opreg.rms_norm(heads, self.norm.weight, self.norm.eps, gate=z.unflatten(1, self.value_shape))
        return self.out(normed.flatten(1))


class Qwen3_5(Llama):
    has_states = True

    def norm(self, source: Any) -> RMSNorm:
        return RMSNorm(source.weight.data, source.eps, weight_offset=1.0)

    def layer(self, source: Any) -> Layer:
        is_recurrent = hasattr(source, "linear_attn")
        return Layer(
            self.norm(source.input_layernorm),
            DeltaNet(source.linear_attn) if is_recurrent else GatedAttention(source.self_attn, self.rope),
            self.norm(source.post_attention_layernorm),
            MLP(source.mlp, self.config.hidden_act),
        )

    @property
    def attention_layers(self) -> int:
        return sum(isinstance(layer.attention, Attention) for layer in self.layers)

    def empty_states(self, slots: int) -> list[Tensor]:
        """The convolutions' latest inputs, and the rule's states."""
        nets = [layer.attention for layer in self.layers if isinstance(layer.attention, DeltaNet)]
        if not nets:
            return []
        (channels, width), sizes = nets[0].conv_weight.shape, (*nets[0].value_shape, nets[0].key_shape[1])
        zeros = self.embedding.new_zeros
        return [zeros(len(nets), slots, channels, width - 1), zeros(len(nets), slots, *sizes, dtype=torch.float32)]

    def by_layer(self, caches: list[Tensor]) -> list[Cache]:
        attending, recurrent = zip(*caches[:2], strict=True), zip(*caches[2:], strict=True)
        return [next(recurrent if isinstance(layer.attention, DeltaNet) else attending) for layer in self.layers]
