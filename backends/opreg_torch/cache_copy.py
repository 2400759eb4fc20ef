"""Reading a cache by slot, and copying its blocks. No shape depends on an index's value."""

import torch
from torch import Tensor

from opreg import Call
from opreg.kit import CACHE_DTYPES, CacheShape, Coding, KvFormat, codings
from opreg_reference.cache_copy import result_dtype
from opreg_reference.formats import saturated
from opreg_reference.kv_cache import parts_of, rows_at
from opreg_torch.claims import implement
from opreg_torch.kv_cache import Scale, per_head


@implement("kv_cache_read", dtypes=CACHE_DTYPES, features=["strided", "float8_cache", "value_size"])
def kv_cache_read(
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
    key_coding, value_coding = codings(kv_format)
    blocks, block_size, _, _ = CacheShape.of(key_cache, layout, key_coding)
    slots, dtype = slot_mapping.long(), result_dtype(key_cache.dtype, dtype)
    safe = slots.clamp(0, blocks * block_size - 1)
    exists = (safe == slots)[:, None, None]
    missing = torch.where(slots < 0, 0.0, torch.nan).to(dtype)[:, None, None]

    def read(cache: Tensor, scale: Scale, coding: Coding | None) -> Tensor:
        rows = rows_at(parts_of(cache, layout, coding), coding, safe // block_size, safe % block_size)
        if scale is not None:
            rows = rows.float() * per_head(scale, rows.device)
        return (saturated(rows, dtype) if coding else rows.to(dtype)).where(exists, missing).contiguous()

    return read(key_cache, k_scale, key_coding), read(value_cache, v_scale, value_coding)


def declines_capture(call: Call) -> str | None:
    if call.capturing and not call.device == call.source.device == call.pairs.device:
        return "cannot copy between devices inside a CUDA graph"
    return None


@implement(
    "copy_blocks",
    dtypes=CACHE_DTYPES,
    features=["strided", "float8_cache", "two_devices", "many_strides"],
    declines=declines_capture,
)
def copy_blocks(source: Tensor, target: Tensor, pairs: Tensor, *, dim: int = 0) -> None:
    """A pair out of range repeats a valid one. With none, block 0 of the target is given what it holds."""
    if len(pairs) == 0:
        return
    if source.itemsize == 1:
        source, target = source.view(torch.uint8), target.view(torch.uint8)
    read, written = pairs.long().unbind(1)
    is_valid = (read >= 0) & (read < source.shape[dim]) & (written >= 0) & (written < target.shape[dim])
    order, any_valid = torch.arange(len(pairs), device=pairs.device), is_valid.any()
    order = order.where(is_valid, (order * is_valid).amax())
    blocks = source.index_select(dim, _on(source, read[order] * any_valid))
    blocks = _on(target, blocks).where(_on(target, any_valid), target.narrow(dim, 0, 1))
    target.index_copy_(dim, _on(target, written[order] * any_valid), blocks)


def _on(cache: Tensor, tensor: Tensor) -> Tensor:
    """The host waits only for what it is about to read."""
    return tensor.to(cache.device, non_blocking=not cache.is_cpu)
