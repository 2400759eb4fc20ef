"""Copying out of a paged cache: tokens by slot, and whole blocks."""

from typing import Literal

import torch
from torch import Tensor

from opreg_reference.formats import Coding, KvFormat, codings, saturated
from opreg_reference.kv_cache import head_size_of, parts_of, per_head, rows_at


def kv_cache_read(
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    *,
    layout: Literal["NHD", "HND"] = "NHD",
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    dtype: torch.dtype | None = None,
    kv_format: KvFormat | None = None,
) -> tuple[Tensor, Tensor]:
    """Gather the keys and values at some slots of a paged KV cache: the inverse of `kv_cache_write`.

    Args:
        key_cache: `[blocks, block_size, H, D]`, in a float type or float8.
        value_cache: `[blocks, block_size, H, Dv]`, in the dtype of `key_cache`.
        slot_mapping: Integers `[T]`. A negative slot gives zeros.
        layout: As for `kv_cache_write`.
        k_scale: Only for float8: the scale that the keys were written with, by which they are now multiplied.
        v_scale: The same for the values.
        dtype: Of the results. By default the cache's, or bfloat16 for float8 and for a `kv_format`.
        kv_format: The format in which the caches were written.

    Returns:
        The keys `[T, H, D]` and the values `[T, H, Dv]`.

    Examples:
        >>> import torch, opreg
        >>> cache = torch.arange(8.0).view(2, 4, 1, 1)  # 2 blocks of 4 tokens
        >>> opreg.kv_cache_read(cache, cache, torch.tensor([5, -1, 2]))[0].flatten().tolist()
        [5.0, 0.0, 2.0]
    """

    def read(cache: Tensor, scale: float | Tensor | None, coding: Coding | None) -> Tensor:
        parts, wanted = parts_of(cache, layout, coding), result_dtype(cache.dtype, dtype)
        blocks, block_size = parts[0].shape[:2]
        exists = (slot_mapping >= 0) & (slot_mapping.long() < blocks * block_size)
        slots = slot_mapping.long().where(exists, 0)
        rows = rows_at(parts, coding, slots // block_size, slots % block_size).float() * per_head(scale, cache.device)
        rows = rows.where(exists[:, None, None], torch.where(slot_mapping < 0, 0.0, torch.nan)[:, None, None])
        return (saturated(rows, wanted) if coding else rows.to(wanted)).contiguous()

    key_coding, value_coding = codings(kv_format)
    return read(key_cache, k_scale, key_coding), read(value_cache, v_scale, value_coding)


def result_dtype(stored: torch.dtype, asked: torch.dtype | None) -> torch.dtype:
    return asked or (torch.bfloat16 if stored.itemsize == 1 else stored)


def empty_rows(
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    layout: str,
    dtype: torch.dtype | None,
    kv_format: KvFormat | None,
    **_: object,
) -> tuple[Tensor, Tensor]:
    """Room for the results of `kv_cache_read`."""
    rows = slot_mapping.shape[0], key_cache.shape[2 if layout == "NHD" and not kv_format else 1]
    dtype, (key_coding, value_coding) = result_dtype(key_cache.dtype, dtype), codings(kv_format)
    key = key_cache.new_empty((*rows, head_size_of(key_cache, key_coding)), dtype=dtype)
    return key, key.new_empty((*rows, head_size_of(value_cache, value_coding)))


def copy_blocks(source: Tensor, target: Tensor, pairs: Tensor, *, dim: int = 0) -> None:
    """Copy blocks within a cache (copy on write), or from one cache to another (swapping).

    Args:
        source: A cache of any shape, in a float type, float8 or, as with a `kv_format`, uint8.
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
