"""`kv_cache_read` and `copy_blocks` as calls of their kernels."""

from typing import Protocol

import torch
from torch import Tensor

from opreg import Call
from opreg.kit import BlockViews, CacheShape, KvFormat
from opreg_native import formats
from opreg_native.kv_cache import Scale
from opreg_reference.cache_copy import empty_rows, result_dtype


class ReadKernel(Protocol):
    def __call__(
        self,
        key_cache: Tensor,
        value_cache: Tensor,
        slot_mapping: Tensor,
        heads_first: bool,
        k_scale: Scale,
        v_scale: Scale,
        key: Tensor,
        value: Tensor,
        threads: int = 1,  # of the CPU
        /,
    ) -> None: ...


class CopyKernel(Protocol):
    """The caches are `BlockViews`, and `mark` is the address of `kit.skip_mark`."""

    def __call__(self, source: Tensor, target: Tensor, pairs: Tensor, mark: int, threads: int = 1, /) -> None: ...


def read_defines(call: Call) -> dict[str, object]:
    """Only a packed cache's sizes are among them."""
    macros = formats.defines(call.dtype, call.kv_format) | {"dtype": result_dtype(call.dtype, call.arguments["dtype"])}
    if call.kv_format:
        keys, values = CacheShape.of_keys(call.arguments), CacheShape.of_values(call.arguments)
        macros |= {"head_size": int(keys.head_size), "value_size": int(values.head_size)}
    return macros


def kv_cache_read(
    kernel: ReadKernel,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    *,
    layout: str = "NHD",
    k_scale: Scale = None,
    v_scale: Scale = None,
    dtype: torch.dtype | None = None,
    kv_format: KvFormat | None = None,
) -> tuple[Tensor, Tensor]:
    key, value = empty_rows(key_cache, value_cache, slot_mapping, layout, dtype, kv_format)
    kernel(key_cache, value_cache, slot_mapping, layout == "HND", k_scale, v_scale, key, value)
    return key, value


def copy_blocks(
    plan: tuple[tuple[CopyKernel, BlockViews], int], source: Tensor, target: Tensor, pairs: Tensor, *, dim: int = 0
) -> None:
    (kernel, views), mark = plan
    kernel(*views(source, target, pairs), mark)
