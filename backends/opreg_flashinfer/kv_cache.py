"""`kv_cache_write`, as an append to as many one-block sequences as there are tokens."""

from typing import Any

import torch
from torch import Tensor

from opreg import Call
from opreg.kit import CacheShape, harmless_writes
from opreg_flashinfer import library

MOST_LANES = 8192  # of a token: one block of 1024 threads copies them, 8 each


def declines(call: Call) -> str | None:
    _, heads, size = call.key.shape
    if heads * size > MOST_LANES:
        return f"takes at most {MOST_LANES} lanes in a token's key, not {heads * size}"
    if call.key_cache.strides != call.value_cache.strides:
        return "needs both caches to have the same strides"
    return library.declines_layout(call, size, "key_cache", "value_cache") or library.declines_size(call, "key_cache")


def kv_cache_write(
    flashinfer: Any,
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    *,
    layout: str = "NHD",
) -> None:
    if len(slot_mapping) == 0:
        return
    tokens, (blocks, rows), any_valid = harmless_writes(slot_mapping, CacheShape.of(key_cache, layout))
    key, value = (
        new[tokens].where(any_valid, cache[0, 0] if layout == "NHD" else cache[0, :, 0]).contiguous()
        for new, cache in ((key, key_cache), (value, value_cache))
    )
    bounds = torch.arange(len(tokens) + 1, dtype=torch.int32, device=key.device)
    with library.writing(key_cache, value_cache) as caches:
        flashinfer.append_paged_kv_cache(key, value, bounds[:-1], rows, caches, blocks, bounds, rows + 1, layout)
