"""`kv_cache_write` and `rope_kv_write`."""

from collections.abc import Sequence

from torch import Tensor

from opreg_triton import preamble
from opreg_triton.launch import Target
from opreg_triton.preamble import Part, Rotation
from opreg_triton.views import Heads


def kv_cache_write(
    target: Target,
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    *,
    layout: str = "NHD",
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
) -> None:
    parts = {
        "key": Part.of(key, 1, key.shape[2], Heads.of_cache(key_cache, layout), scale=k_scale),
        "value": Part.of(value, 1, value.shape[2], Heads.of_cache(value_cache, layout), scale=v_scale),
    }
    cache = preamble.cache_arguments(slot_mapping, value_cache, layout)
    preamble.launch(target, len(slot_mapping), key.shape[2], parts, **cache)


def rope_kv_write(
    target: Target,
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
    layout: str = "NHD",
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
) -> None:
    parts = {
        "query": Part.of(query, 1, head_size, norm=q_norm),
        "key": Part.of(key, 1, head_size, Heads.of_cache(key_cache, layout), k_norm, k_scale),
        "value": Part.of(value, 1, value_cache.shape[3], Heads.of_cache(value_cache, layout), scale=v_scale),
    }
    rotation = Rotation(positions, cos_sin_cache, is_neox, sections, interleaved).arguments()
    cache = preamble.cache_arguments(slot_mapping, value_cache, layout)
    preamble.launch(target, len(query), head_size, parts, **rotation, **cache, eps=float(eps), INPLACE=True)
