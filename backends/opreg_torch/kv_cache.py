"""Cache writes as one `index_put_` for each cache. No shape depends on a slot's value, as XLA needs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from opreg.kit import FLOAT8, CacheShape, Coding, KvFormat, codings, harmless_writes
from opreg_reference.formats import saturated
from opreg_reference.kv_cache import head_size_of, parts_of
from opreg_torch import rope
from opreg_torch.claims import implement

Scale = float | Tensor | None


@implement("kv_cache_write", features=["strided", "float8_cache", "value_size"])
def kv_cache_write(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    *,
    layout: str = "NHD",
    k_scale: Scale = None,
    v_scale: Scale = None,
    kv_format: KvFormat | None = None,
) -> None:
    if len(slot_mapping) == 0:
        return
    both = codings(kv_format)
    tokens, where, any_valid = harmless_writes(slot_mapping, CacheShape.of(key_cache, layout, both[0]))
    for rows, cache, scale, coding in zip(
        (key, value), (key_cache, value_cache), (k_scale, v_scale), both, strict=True
    ):
        stored = _stored(rows.index_select(0, tokens), cache.dtype, scale, coding)
        cache = cache.view(torch.uint8) if cache.dtype in FLOAT8 else cache
        for part, own in zip(parts_of(cache, layout, coding), stored, strict=True):
            part.index_put_(where, own.where(any_valid, part[0, 0]))


def _stored(rows: Tensor, dtype: torch.dtype, scale: Scale, coding: Coding | None) -> tuple[Tensor, ...]:
    """For each part of a cache, with float8 as its bytes."""
    if coding:
        return coding.encode(rows)
    if dtype in FLOAT8:
        return (saturated(rows.float() / per_head(scale, rows.device), dtype).view(torch.uint8),)
    return (rows,)


@implement("rope_kv_write", features=["strided", "float8_cache", "value_size"])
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
    weight_offset: float = 0.0,
    layout: str = "NHD",
    k_scale: Scale = None,
    v_scale: Scale = None,
    kv_format: KvFormat | None = None,
) -> None:
    cos_sin = rope.angles(positions, cos_sin_cache, sections, interleaved)
    query, key = rope.as_heads(query, 1, head_size), rope.as_heads(key, 1, head_size).clone()
    for heads, weight in ((query, q_norm), (key, k_norm)):
        channels = heads.float()
        if weight is not None:
            channels = (
                channels
                * torch.rsqrt(channels.square().mean(dim=-1, keepdim=True) + eps)
                * (weight.float() + weight_offset)
            )
            heads.copy_(channels)
        rope.rotate(channels, cos_sin, is_neox, out=heads)
    value = rope.as_heads(value, 1, head_size_of(value_cache, codings(kv_format)[1]))
    caches = key_cache, value_cache
    kv_cache_write(
        key, value, *caches, slot_mapping, layout=layout, k_scale=k_scale, v_scale=v_scale, kv_format=kv_format
    )


def per_head(scale: Scale, device: torch.device) -> Tensor:
    """[H, 1] or [1, 1], on the device: torch would multiply by a Python number's reciprocal."""
    if isinstance(scale, Tensor):
        return scale.reshape(-1, 1)
    return torch.full((1, 1), 1.0 if scale is None else scale, dtype=torch.float32, device=device)
