"""Writing keys and values into a paged cache."""

from typing import Literal

import torch
from torch import Tensor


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
) -> None:
    """Store each token's key and value at its slot. A negative slot is padding.

    key, value: [T, H, D]
    key_cache, value_cache: [blocks, block_size, H, D] ("NHD") or [blocks, H, block_size, D] ("HND")
    slot_mapping: [T] or shorter
    k_scale, v_scale: a float8 cache stores x / scale; a float, or float32 [1] or [H]
    """
    for rows, cache, scale in ((key, key_cache, k_scale), (value, value_cache, v_scale)):
        blocks = as_nhd(cache, layout)
        if cache.dtype != rows.dtype:
            limit = torch.finfo(cache.dtype).max
            rows = (rows.float() / per_head(scale, rows.device)).clamp(-limit, limit).to(cache.dtype)
        block_size = blocks.shape[1]
        for token, slot in enumerate(slot_mapping.tolist()):
            if 0 <= slot < len(blocks) * block_size:
                blocks[slot // block_size, slot % block_size] = rows[token]


def as_nhd(cache: Tensor, layout: str) -> Tensor:
    return cache if layout == "NHD" else cache.transpose(1, 2)


def gather(cache: Tensor, *indices: Tensor) -> Tensor:
    """`cache[indices]`, which torch 2.9 lacks for float8 on the CPU."""
    return cache.view(torch.uint8)[indices].view(cache.dtype) if cache.itemsize == 1 else cache[indices]


def per_head(scale: float | Tensor | None, device: torch.device) -> Tensor:
    """A cache's scale as float32 [H, 1] or [1, 1]."""
    return torch.as_tensor(1.0 if scale is None else scale, dtype=torch.float32, device=device).reshape(-1, 1)
