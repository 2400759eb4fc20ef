"""Copying out of a paged cache: tokens by slot, and whole blocks."""

from typing import Literal

import torch
from torch import Tensor

from opreg_reference.kv_cache import as_nhd, gather, per_head


def kv_cache_read(
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    *,
    layout: Literal["NHD", "HND"] = "NHD",
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Gather the keys and values at some slots of a paged KV cache: the inverse of `kv_cache_write`.

    Args:
        key_cache: `[blocks, block_size, H, D]`, in a float type or float8.
        value_cache: `[blocks, block_size, H, Dv]`, in the dtype of `key_cache`.
        slot_mapping: Integers `[T]`. A negative slot gives zeros.
        layout: As for `kv_cache_write`.
        k_scale: Only for float8: the scale that the keys were written with, by which they are now multiplied.
        v_scale: The same for the values.
        dtype: Of the results. By default the cache's, or bfloat16 for a float8 cache.

    Returns:
        The keys `[T, H, D]` and the values `[T, H, Dv]`.

    Examples:
        >>> import torch, opreg
        >>> cache = torch.arange(8.0).view(2, 4, 1, 1)  # 2 blocks of 4 tokens
        >>> opreg.kv_cache_read(cache, cache, torch.tensor([5, -1, 2]))[0].flatten().tolist()
        [5.0, 0.0, 2.0]
    """

    def read(cache: Tensor, scale: float | Tensor | None) -> Tensor:
        blocks = as_nhd(cache, layout)
        block_size = blocks.shape[1]
        exists = (slot_mapping >= 0) & (slot_mapping.long() < len(blocks) * block_size)
        slots = slot_mapping.long().where(exists, 0)
        rows = gather(blocks, slots // block_size, slots % block_size).float() * per_head(scale, cache.device)
        missing = torch.where(slot_mapping < 0, 0.0, torch.nan)
        return (
            rows.where(exists[:, None, None], missing[:, None, None]).to(result_dtype(cache.dtype, dtype)).contiguous()
        )

    return read(key_cache, k_scale), read(value_cache, v_scale)


def result_dtype(stored: torch.dtype, asked: torch.dtype | None) -> torch.dtype:
    return asked or (torch.bfloat16 if stored.itemsize == 1 else stored)


def empty_rows(
    key_cache: Tensor, value_cache: Tensor, slot_mapping: Tensor, layout: str, dtype: torch.dtype | None, **_: object
) -> tuple[Tensor, Tensor]:
    """Room for the results of `kv_cache_read`."""
    rows = slot_mapping.shape[0], key_cache.shape[2 if layout == "NHD" else 1]
    dtype = result_dtype(key_cache.dtype, dtype)
    key, value = (cache.new_empty((*rows, cache.shape[3]), dtype=dtype) for cache in (key_cache, value_cache))
    return key, value


def copy_blocks(source: Tensor, target: Tensor, pairs: Tensor, *, dim: int = 0) -> None:
    """Copy blocks within a cache (copy on write), or from one cache to another (swapping).

    Args:
        source: A cache of any shape, in a float type or float8.
        target: Of the same dtype, and of the same shape but for its number of blocks. It may lie on another device.
            It may also be `source` itself; then no block may be both read and written.
        pairs: Integers `[N, 2]`, on the device of either cache or on the CPU. Block `pairs[i, 0]` of `source` goes to
            block `pairs[i, 1]` of `target`.
        dim: The dimension of blocks. With 2, one call serves all layers of a cache `[layers, 2, blocks, ...]`.

    Examples:
        >>> import torch, opreg
        >>> cache = torch.arange(6.0).view(3, 2)
        >>> opreg.copy_blocks(cache, cache, torch.tensor([[0, 2]]))
        >>> cache.tolist()
        [[0.0, 1.0], [2.0, 3.0], [0.0, 1.0]]
    """
    for read, written in pairs.tolist():
        if 0 <= read < source.shape[dim] and 0 <= written < target.shape[dim]:
            target.select(dim, written).copy_(source.select(dim, read))
