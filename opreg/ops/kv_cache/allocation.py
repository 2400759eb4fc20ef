"""Making the two caches of a layer."""

import typing
from typing import Literal

import torch
from torch import Tensor

from opreg.core import validation
from opreg.core.dtypes import CACHE_DTYPES, FLOAT8
from opreg.core.validation import need
from opreg_reference.formats import SIZE_MULTIPLE, Coding, KvFormat, codings


def empty_kv_cache(
    blocks: int,
    block_size: int,
    heads: int,
    head_size: int,
    *,
    kv_format: KvFormat | None = None,
    dtype: torch.dtype | None = None,
    value_size: int | None = None,
    layout: Literal["NHD", "HND"] = "NHD",
    device: torch.device | str | int | None = None,
) -> tuple[Tensor, Tensor]:
    """A key cache and a value cache that hold zeros.

    Args:
        blocks: Of each cache.
        block_size: The tokens of a block. On a GPU, multiples of 16 are the fastest.
        heads: The KV heads.
        head_size: The elements of a key. With a `kv_format`, a multiple of 32.
        kv_format: "int8", "k8v4" or "int4". The caches are then uint8, and each call on them names the format.
        dtype: A float type or float8; by default torch's. A cache with a `kv_format` serves all three float types.
        value_size: The elements of a value, if they differ from `head_size`.
        layout: As for `kv_cache_write`.
        device: By default torch's.

    Examples:
        >>> import opreg
        >>> caches = opreg.empty_kv_cache(100, 16, 8, 128, kv_format="k8v4")
        >>> sum(cache.nbytes for cache in caches) // (100 * 16 * 8)  # for one head of one token
        200
    """
    sizes = {"head_size": head_size, "value_size": head_size if value_size is None else value_size}
    counts = {"blocks": blocks, "block_size": block_size, "heads": heads, **sizes}
    with validation.naming("empty_kv_cache"):
        validation.check_options(counts | {"kv_format": kv_format, "layout": layout}, _ANNOTATIONS)
        for name, count in counts.items():
            need(count > 0, name, count, "positive")
        need(dtype is None or dtype in CACHE_DTYPES, "dtype", dtype, "a float type or float8")
        need(kv_format or dtype != torch.uint8, "kv_format", None, "given for a uint8 cache")
        need(not kv_format or dtype not in FLOAT8, "dtype", dtype, f"None: {kv_format!r} holds integers")
        pairs = zip(sizes.values(), codings(kv_format), strict=True)
        shapes = [shape_of_cache(blocks, block_size, heads, size, layout, coding) for size, coding in pairs]
    key_cache, value_cache = (
        torch.zeros(shape, dtype=torch.uint8 if kv_format else dtype, device=device) for shape in shapes
    )
    return key_cache, value_cache


def shape_of_cache(
    blocks: int, block_size: int, heads: int, size: int, layout: str | None, coding: Coding | None
) -> tuple[int, ...]:
    if coding:
        need(size % SIZE_MULTIPLE == 0, "a head's size", size, f"a multiple of {SIZE_MULTIPLE} with a kv_format")
        return blocks, heads, block_size, *coding.row_shape(size)
    return (blocks, heads, block_size, size) if layout == "HND" else (blocks, block_size, heads, size)


_ANNOTATIONS = typing.get_type_hints(empty_kv_cache)
