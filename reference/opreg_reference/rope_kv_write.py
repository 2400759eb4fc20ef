"""A layer's preamble: per-head RMSNorm, rotation, cache write."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from opreg_reference.kv_cache import kv_cache_write
from opreg_reference.rope import angles, rotate


def rope_kv_write(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    head_size: int,
    cos_sin_cache: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    *,
    is_neox: bool = True,
    sections: Sequence[int] | None = None,
    interleaved: bool = False,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    eps: float = 1e-6,
    layout: Literal["NHD", "HND"] = "NHD",
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
) -> None:
    """Normalise and rotate `query` in place; store the normalised, rotated key and the value.

    positions: [T] or, with `sections`, [3, T]
    query, key, value: [T, H, D] or [T, H * D]
    q_norm, k_norm: RMSNorm weights, [head_size]
    The other arguments are those of `mrope` and `kv_cache_write`.
    """
    cos, sin = angles(positions, cos_sin_cache, sections, interleaved)

    def heads(x: Tensor, size: int) -> Tensor:
        return x.unflatten(-1, (-1, size)) if x.dim() == 2 else x

    def prepared(x: Tensor, weight: Tensor | None) -> Tensor:
        lanes = heads(x, head_size).float()
        if weight is not None:
            lanes = lanes * torch.rsqrt(lanes.square().mean(dim=-1, keepdim=True) + eps) * weight.float()
        return rotate(lanes, cos, sin, is_neox).to(x.dtype)

    query.copy_(prepared(query, q_norm).view(query.shape))
    kv_cache_write(
        prepared(key, k_norm),
        heads(value, value_cache.shape[-1]),
        key_cache,
        value_cache,
        slot_mapping,
        layout=layout,
        k_scale=k_scale,
        v_scale=v_scale,
    )
