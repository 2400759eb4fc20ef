"""DeepSeek-V3: multi-head latent attention (MLA) with YaRN, and a mixture of experts."""

from typing import Any

import torch
from torch import Tensor

import opreg
from opreg.kit import KvFormat

from ..layers import MLP, Cache, Layer, Linear, RMSNorm, Step
from .llama import Llama


class LatentAttention:
    """The cache holds one latent and one rotary key for each token, which all heads share.

    Keys and values are never rebuilt from the latents. Their two up-projections are absorbed instead: the keys' is
    applied to the query, and the values' to the result. docs/mla.md also has the form that prefills faster.
    """

    def __init__(self, source: Any, rope: opreg.RotaryEmbedding) -> None:
        self.rope, self.scale = rope, source.qk_head_dim**-0.5 * rope.softmax_multiplier
        self.query: list[Linear | RMSNorm] = (
            [Linear(source.q_proj)]
            if source.q_lora_rank is None
            else [Linear(source.q_a_proj), RMSNorm.of(source.q_a_layernorm), Linear(source.q_b_proj)]
        )
        self.compress, self.latent_norm = Linear(source.kv_a_proj_with_mqa), RMSNorm.of(source.kv_a_layernorm)
        up = source.kv_b_proj.weight.data.unflatten(0, (source.num_heads, -1))
        self.key_up, self.value_up = up.split([source.qk_nope_head_dim, source.v_head_dim], dim=1)
        self.out = Linear(source.o_proj)

    def __call__(self, x: Tensor, step: Step, cache: Cache) -> Tensor:
        rope, norm, (rows,) = self.rope, self.latent_norm, cache
        heads, nope_size, latent_size = self.key_up.shape
        q = x
        for stage in self.query:
            q = stage(q)
        q_nope, q_pe = q.view(len(x), heads, -1).split([nope_size, rope.head_size], dim=2)
        latent, key_pe = self.compress(x).split([latent_size, rope.head_size], dim=1)
        opreg.rope_mla_write(
            step.positions, q_pe, latent, key_pe, rope.cos_sin_cache, rows, step.slots,
            is_neox=rope.is_neox_style, norm=norm.weight, eps=norm.eps,
        )  # fmt: skip
        q = torch.cat([torch.einsum("thd,hdl->thl", q_nope, self.key_up), q_pe], dim=2)
        keys = rows.unsqueeze(2)  # one KV head, whose values are the start of its keys
        latents = opreg.paged_attention(q, keys, keys[..., :latent_size], step.batch, scale=self.scale)
        return self.out(torch.einsum("thl,hdl->thd", latents, self.value_up).flatten(1))


class MoE:
    """Every expert runs on every token, and those that the router did not choose get a weight of 0.

    That keeps all shapes fixed, as a CUDA graph needs. A production engine has a grouped GEMM here.
    """

    def __init__(self, source: Any) -> None:
        self.config, self.shared = source.config, MLP(source.shared_experts, source.config.hidden_act)
        self.router, self.bias = source.gate.weight.data.float(), source.gate.e_score_correction_bias
        self.gate_up, self.down = source.experts.gate_up_proj.data, source.experts.down_proj.data

    def route(self, x: Tensor) -> Tensor:
        """Each token's weight for each expert. It takes the best experts within the best groups."""
        config = self.config
        scores = (x.float() @ self.router.T).sigmoid()
        groups = (scores + self.bias).unflatten(1, (config.n_group, -1))
        best_groups = groups.topk(2).values.sum(dim=2).topk(config.topk_group).indices
        penalty = torch.full_like(groups[..., 0], -torch.inf).scatter(1, best_groups, 0.0)
        chosen = (groups + penalty[..., None]).flatten(1).topk(config.num_experts_per_tok).indices
        weights = scores.gather(1, chosen)
        if config.norm_topk_prob:
            weights /= weights.sum(dim=1, keepdim=True) + 1e-20
        return torch.zeros_like(scores).scatter(1, chosen, weights * config.routed_scaling_factor)

    def __call__(self, x: Tensor) -> Tensor:
        hidden = opreg.act_and_mul(x.expand(len(self.down), -1, -1) @ self.gate_up.mT, self.shared.activation)
        return self.shared(x) + torch.einsum("te,eth->th", self.route(x).to(x.dtype), hidden @ self.down.mT)


class DeepseekV3(Llama):
    def empty_caches(
        self, blocks: int, block_size: int, dtype: torch.dtype, kv_format: KvFormat | None
    ) -> list[Tensor]:
        if kv_format:
            raise ValueError(f"{kv_format} is not for MLA, whose cache is smaller already; try float8")
        shape = len(self.layers), blocks, block_size, self.config.kv_lora_rank + self.rope.head_size
        return [torch.empty(shape, dtype=dtype, device=self.device)]

    def layer(self, source: Any) -> Layer:
        return Layer(
            self.norm(source.input_layernorm),
            LatentAttention(source.self_attn, self.rope),
            self.norm(source.post_attention_layernorm),
            MoE(source.mlp) if hasattr(source.mlp, "experts") else MLP(source.mlp, self.config.hidden_act),
        )
