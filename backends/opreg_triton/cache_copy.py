"""`kv_cache_read` and `copy_blocks`."""

from functools import partial

import torch
from torch import Tensor

from opreg import Call
from opreg.kit import CACHE_DTYPES, BlockViews, CacheShape, KvFormat, skip_mark
from opreg_reference.cache_copy import empty_rows, result_dtype
from opreg_triton import claims, target
from opreg_triton.rows import TILE_ELEMENTS, RowKernel
from opreg_triton.tiling import power_of_two
from opreg_triton.traits import code_bits
from opreg_triton.views import Rows, cache_heads, cache_scale, indices

INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}  # as which any GPU copies any dtype

implement = partial(claims.implement, dtypes=CACHE_DTYPES, same_bits=True)


def _declines_read(call: Call) -> str | None:
    return target.declines(call, result_dtype(call.dtype, call.arguments["dtype"]))


def _prepare_read(call: Call) -> RowKernel:
    keys, values = CacheShape.of_keys(call.arguments), CacheShape.of_values(call.arguments)
    key_size, value_size, (key_bits, value_bits) = int(keys.head_size), int(values.head_size), code_bits(call.kv_format)
    traits = {"key_size": key_size, "value_size": value_size, "key_bits": key_bits, "value_bits": value_bits}
    size = max(key_size, value_size)
    widest = power_of_two(size) if call.kv_format else TILE_ELEMENTS
    return RowKernel(call.device, "read_cache", size, dims=2, widest=widest, block_size=int(keys.block_size), **traits)


@implement(
    "kv_cache_read", features=["strided", "float8_cache", "value_size"], declines=_declines_read, prepare=_prepare_read
)
def kv_cache_read(
    kernel: RowKernel,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    *,
    layout: str = "NHD",
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    dtype: torch.dtype | None = None,
    kv_format: KvFormat | None = None,
) -> tuple[Tensor, Tensor]:
    key, value = empty_rows(key_cache, value_cache, slot_mapping, layout, dtype, kv_format)
    rows = key.shape[:2]
    keys = (cache_heads(key_cache, layout), cache_scale(k_scale), key)
    values = (cache_heads(value_cache, layout), cache_scale(v_scale), value)
    programs = kernel.count_tiles(rows) * kernel.tiles_per_row
    kernel.launch(programs, rows, (*keys, *values, *indices(slot_mapping)), key_cache.shape[0])
    return key, value


def _prepare_copy(call: Call) -> tuple[RowKernel, BlockViews, Tensor]:
    views = BlockViews.of(call)
    return RowKernel(call.device, "copy_blocks", views.shape[-1], dims=3), views, skip_mark("copy_blocks", call.device)


@implement("copy_blocks", features=["strided", "float8_cache"], declines=None, prepare=_prepare_copy, marks_skips=True)
def copy_blocks(
    plan: tuple[RowKernel, BlockViews, Tensor], source: Tensor, target: Tensor, pairs: Tensor, *, dim: int = 0
) -> None:
    kernel, views, mark = plan
    source, target, pairs = views(source, target, pairs)
    rows = views.shape[:-1]
    integer = INTEGERS[source.itemsize]
    read = (Rows(source.view(integer), *views.source_strides), source.stride(0))
    written = (Rows(target.view(integer), *views.target_strides), target.stride(0))
    programs = len(pairs) * kernel.count_tiles(rows) * kernel.tiles_per_row
    counts = len(source), len(target), len(pairs), int(source.data_ptr() == target.data_ptr())
    kernel.launch(programs, rows, (*read, *written, pairs, *pairs.stride(), mark), *counts)
