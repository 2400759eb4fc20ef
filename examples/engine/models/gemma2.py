"""Gemma-2: soft caps on the scores and on the logits, a window in every other layer, and two more norms."""

from typing import Any

from torch import Tensor

from ..layers import MLP, Layer, RMSNorm, Step
from .llama import Attention, Llama


class Gemma2(Llama):
    def norm(self, source: Any) -> RMSNorm:
        return RMSNorm(source.weight.data, source.eps, weight_offset=1.0)

    def layer(self, source: Any) -> Layer:
        attention = Attention(source.self_attn, self.rope, soft_cap=self.config.attn_logit_softcapping)
        mlp = MLP(source.mlp, self.config.hidden_activation)
        after_attention = self.norm(source.post_attention_layernorm)
        after_mlp = self.norm(source.post_feedforward_layernorm)
        return Layer(
            self.norm(source.input_layernorm),
            lambda x, step, cache: after_attention(attention(x, step, cache)),
            self.norm(source.pre_feedforward_layernorm),
            lambda x: after_mlp(mlp(x)),
        )

    def embed(self, tokens: Tensor) -> Tensor:
        x = super().embed(tokens)
        return x * x.new_full((), x.shape[1] ** 0.5)  # the model was trained with this factor rounded to its dtype

    def __call__(self, x: Tensor, step: Step, caches: list[Tensor], rows: Tensor | slice) -> Tensor:
        logits = super().__call__(x, step, caches, rows)
        cap: float | None = self.config.final_logit_softcapping
        return (logits / cap).tanh() * cap if cap else logits
