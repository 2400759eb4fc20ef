"""Writing keys and values into a paged cache."""

from typing import Literal

import torch
from torch import Tensor

from opreg_reference.formats import Coding, KvFormat, codings


def kv_cache_write(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    *,
    layout: Literal["NHD", "HND"] = "NHD",
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    kv_format: KvFormat | None = None,
) -> None:
    """Store each token's key and value at its slot of a paged KV cache.

    Args:
        key: `[T, H, D]`.
        value: `[T, H, Dv]`.
        key_cache: `[blocks, block_size, H, D]`, in the key's dtype, `float8_e4m3fn` or `float8_e5m2`.
        value_cache: `[blocks, block_size, H, Dv]`, in the dtype of `key_cache`.
        slot_mapping: Integers, `[T]` or shorter. Slot `s` is row `s % block_size` of block `s // block_size`.
            A token with a negative slot, or with none, is padding and is skipped.
        layout: With "HND", the caches are `[blocks, H, block_size, D]`.
        k_scale: Only for float8, which stores `key / k_scale`, clamped to its finite range. A positive number,
            or a float32 tensor `[1]` or `[H]`. The default is 1.
        v_scale: The same for the values.
        kv_format: "int8", "k8v4" or "int4", for the caches that `empty_kv_cache` makes in that format. They hold each
            token's scales, so `k_scale` and `v_scale` are refused. `layout` has no effect on them.

    Examples:
        >>> import torch, opreg
        >>> key_cache, value_cache = torch.zeros(2, 2, 4, 1, 1)  # 2 blocks of 4 tokens
        >>> rows = torch.tensor([7.0, 8.0]).view(2, 1, 1)
        >>> opreg.kv_cache_write(rows, rows, key_cache, value_cache, torch.tensor([5, -1]))
        >>> key_cache.flatten().tolist()
        [0.0, 0.0, 0.0, 0.0, 0.0, 7.0, 0.0, 0.0]
    """
    for rows, cache, scale, coding in zip(
        (key, value), (key_cache, value_cache), (k_scale, v_scale), codings(kv_format), strict=True
    ):
        for blocks, stored in zip(parts_of(cache, layout, coding), _stored(rows, cache, scale, coding), strict=True):
            block_size = blocks.shape[1]
            for token, slot in enumerate(slot_mapping.tolist()):
                if 0 <= slot < len(blocks) * block_size:
                    blocks[slot // block_size, slot % block_size] = stored[token]


def _stored(rows: Tensor, cache: Tensor, scale: float | Tensor | None, coding: Coding | None) -> tuple[Tensor, ...]:
    if coding:
        return coding.encode(rows)
    if cache.dtype == rows.dtype:
        return (rows,)
    limit = torch.finfo(cache.dtype).max
    return ((rows.float() / per_head(scale, rows.device)).clamp(-limit, limit).to(cache.dtype),)


def parts_of(cache: Tensor, layout: str, coding: Coding | None) -> tuple[Tensor, ...]:
    """Views `[blocks, block_size, H, ...]` of all that a cache holds of each row."""
    return coding.split(cache) if coding else (as_nhd(cache, layout),)


def rows_at(parts: tuple[Tensor, ...], coding: Coding | None, blocks: Tensor, rows: Tensor) -> Tensor:
    """`[T, H, D]`: decoded to float32 or, without a coding, as they are stored."""
    stored = [gather(part, blocks, rows) for part in parts]
    return coding.decode(*stored) if coding else stored[0]


def head_size_of(cache: Tensor, coding: Coding | None) -> int:
    return coding.size_of(cache.shape) if coding else cache.shape[-1]


def as_nhd(cache: Tensor, layout: str) -> Tensor:
    return cache if layout == "NHD" else cache.transpose(1, 2)


def gather(cache: Tensor, *indices: Tensor) -> Tensor:
    """`cache[indices]`, which torch 2.9 lacks for float8 on the CPU."""
    return cache.view(torch.uint8)[indices].view(cache.dtype) if cache.itemsize == 1 else cache[indices]


def per_head(scale: float | Tensor | None, device: torch.device) -> Tensor:
    """A cache's scale as float32 [H, 1] or [1, 1]."""
    return torch.as_tensor(1.0 if scale is None else scale, dtype=torch.float32, device=device).reshape(-1, 1)
