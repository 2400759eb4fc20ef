"""A layer's preamble: per-head RMSNorm, rotation, cache write."""

from collections.abc import Sequence
from typing import Literal

from torch import Tensor

from opreg_reference.formats import KvFormat, codings
from opreg_reference.kv_cache import head_size_of, kv_cache_write
from opreg_reference.norm import rms_norm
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
    kv_format: KvFormat | None = None,
    weight_offset: float = 0.0,
) -> None:
    """Do all that comes before a layer's attention in one launch: per-head RMSNorm, RoPE, and the cache write.

    The query is rotated in place. The rotated key goes only to the cache, so `key` and `value` stay as they were.

    Args:
        positions: Integers `[T]` or, with `sections`, `[3, T]`.
        query: `[T, Hq, head_size]` or `[T, Hq * head_size]`.
        key: `[T, Hk, head_size]` or flat.
        value: `[T, Hk, Dv]` or flat.
        head_size: The elements of a query or key head.
        cos_sin_cache: As for `rope`.
        key_cache: As for `kv_cache_write`.
        value_cache: As for `kv_cache_write`.
        slot_mapping: As for `kv_cache_write`. A padding token's query is still rotated.
        is_neox: As for `rope`.
        sections: Makes the rotation that of `mrope`.
        interleaved: As for `mrope`.
        q_norm: RMSNorm weights `[head_size]` for each query head, in float32 or the query's dtype.
        k_norm: The same for the keys.
        eps: Added to the mean square in both norms.
        layout: As for `kv_cache_write`.
        k_scale: As for `kv_cache_write`.
        v_scale: As for `kv_cache_write`.
        kv_format: As for `kv_cache_write`.
        weight_offset: Added to each of both norms' weights, in float32. It is 1 for Gemma 3 and Qwen3.5.

    Examples:
        >>> import torch, opreg
        >>> table = torch.tensor([[1.0, 0.0], [0.0, 1.0]])
        >>> query, key, value = torch.tensor([[[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]]]).split(1, dim=1)
        >>> key_cache, value_cache = torch.zeros(2, 1, 2, 1, 2)
        >>> at = torch.tensor([1])  # the token's position, and its slot
        >>> opreg.rope_kv_write(at, query, key, value, 2, table, key_cache, value_cache, at)
        >>> query.flatten().tolist(), key_cache.flatten().tolist()
        ([-2.0, 1.0], [0.0, 0.0, -4.0, 3.0])
    """
    cos, sin = angles(positions, cos_sin_cache, sections, interleaved)

    def heads(x: Tensor, size: int) -> Tensor:
        return x.unflatten(-1, (-1, size)) if x.dim() == 2 else x

    def prepared(x: Tensor, weight: Tensor | None) -> Tensor:
        elements = heads(x, head_size).float()
        if weight is not None:
            elements = rms_norm(elements, weight, eps, weight_offset=weight_offset)
        return rotate(elements, cos, sin, is_neox).to(x.dtype)

    query.copy_(prepared(query, q_norm).view(query.shape))
    kv_cache_write(
        prepared(key, k_norm),
        heads(value, head_size_of(value_cache, codings(kv_format)[1])),
        key_cache,
        value_cache,
        slot_mapping,
        layout=layout,
        k_scale=k_scale,
        v_scale=v_scale,
        kv_format=kv_format,
    )
