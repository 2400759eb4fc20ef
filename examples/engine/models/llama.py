"""Llama, Mistral, Qwen2 and Qwen3. The other models say how they differ from this one."""

from typing import Any

import torch
from torch import Tensor

import opreg
from opreg.kit import KvFormat

from ..layers import MLP, Cache, Layer, Linear, RMSNorm, Step


def window_of(source: Any) -> int | None:
    """That of a transformers attention module's mask."""
    return getattr(source.config if source.config.model_type == "mistral" else source, "sliding_window", None)


class Attention:
    """Grouped-query attention in two launches: all that precedes it, and attention itself."""

    def __init__(self, source: Any, rope: opreg.RotaryEmbedding, soft_cap: float | None = None) -> None:
        config = source.config
        self.qkv, self.out = Linear(source.q_proj, source.k_proj, source.v_proj), Linear(source.o_proj)
        self.heads = [config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads]
        self.rope, self.scale, self.soft_cap, self.eps = rope, source.scaling, soft_cap, config.rms_norm_eps
        self.window = window_of(source)
        self.q_norm = source.q_norm.weight.data if hasattr(source, "q_norm") else None
        self.k_norm = source.k_norm.weight.data if hasattr(source, "k_norm") else None
        self.weight_offset = 0.0

    def __call__(self, x: Tensor, step: Step, cache: Cache) -> Tensor:
        q, k, v = self.project(x)
        return self.out(self.attend(q, k, v, step, cache).flatten(1))

    def project(self, x: Tensor) -> tuple[Tensor, ...]:
        return self.qkv(x).view(len(x), -1, self.rope.head_size).split_with_sizes(self.heads, dim=1)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, step: Step, cache: Cache) -> Tensor:
        rope, (keys, values) = self.rope, cache
        opreg.rope_kv_write(
            step.positions, q, k, v, rope.head_size, rope.cos_sin_cache, keys, values, step.slots,
            sections=rope.sections, kv_format=step.kv_format,
            q_norm=self.q_norm, k_norm=self.k_norm, eps=self.eps, weight_offset=self.weight_offset,
        )  # fmt: skip
        return opreg.paged_attention(
            q, keys, values, step.batch,
            scale=self.scale, window=self.window, soft_cap=self.soft_cap, kv_format=step.kv_format,
        )  # fmt: skip


class Llama:
    """Runs on the weights of a transformers model, on their device and in their dtype."""

    has_states = False  # of recurrent layers

    def __init__(self, source: Any) -> None:
        decoder = source.get_decoder()
        self.config, self.device = decoder.config, source.device
        self.rope = opreg.RotaryEmbedding.from_config(source.config).to(self.device)
        self.max_length = len(self.rope.cos_sin_cache)
        self.embedding: Tensor = decoder.embed_tokens.weight.data
        self.layers = [self.layer(each) for each in decoder.layers]
        self.final_norm, self.lm_head = self.norm(decoder.norm), Linear(source.lm_head)

    @property
    def attention_layers(self) -> int:
        return len(self.layers)

    def empty_caches(
        self, blocks: int, block_size: int, dtype: torch.dtype, kv_format: KvFormat | None
    ) -> list[Tensor]:
        """What the layers store, each `[layers, blocks, ...]`: here keys and values."""
        sizes = self.attention_layers * blocks, block_size, self.config.num_key_value_heads, self.rope.head_size
        caches = opreg.empty_kv_cache(*sizes, kv_format=kv_format, dtype=dtype, device=self.device)
        return [cache.unflatten(0, (self.attention_layers, blocks)) for cache in caches]

    def empty_states(self, slots: int) -> list[Tensor]:
        """What recurrent layers store, each `[layers, slots, ...]`."""
        return []

    def by_layer(self, caches: list[Tensor]) -> list[Cache]:
        """`caches` are those of `empty_caches`, then those of `empty_states`."""
        return list(zip(*caches, strict=True))

    def norm(self, source: Any) -> RMSNorm:
        return RMSNorm.of(source)

    def layer(self, source: Any) -> Layer:
        return Layer(
            self.norm(source.input_layernorm),
            Attention(source.self_attn, self.rope),
            self.norm(source.post_attention_layernorm),
            MLP(source.mlp, self.config.hidden_act),
        )

    def embed(self, tokens: Tensor) -> Tensor:
        return self.embedding.index_select(0, tokens)

    def __call__(self, x: Tensor, step: Step, caches: list[Tensor], rows: Tensor | slice) -> Tensor:
        """Cache the tokens whose embeddings are `x`, [T, hidden], and return the logits after those in `rows`."""
        residual = torch.zeros_like(x)
        for layer, cache in zip(self.layers, self.by_layer(caches), strict=True):
            x, residual = layer(x, residual, step, cache)
        x, _ = self.final_norm.after_adding(x[rows], residual[rows])
        return self.lm_head(x)
