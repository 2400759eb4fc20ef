"""`kv_cache_write`, as an append to as many one-block sequences as there are tokens."""

from typing import Any

import torch
from torch import Tensor

from opreg import Call, registry
from opreg.kit import CacheShape, harmless_writes
from opreg_flashinfer import library


def declines(call: Call) -> str | None:
    _, heads, size = call.key.shape
    if heads * size > library.TOKEN_ELEMENTS:
        return f"takes at most {library.TOKEN_ELEMENTS} elements in a token's key, not {heads * size}"
    if call.key_cache.strides != call.value_cache.strides:
        return "needs both caches to have the same strides"
    return library.declines_layout(call, size, "key_cache", "value_cache") or library.declines_size(call, "key_cache")


@registry.implement(
    "kv_cache_write",
    backend="flashinfer",
    devices=["cuda"],
    dtypes=library.DTYPES,
    features=["strided"],
    graph_safe=True,
    symbolic=True,
    declines=declines,
    prepare=library.with_module("page"),
)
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
    if len(slot_mapping) == 0 or key_cache.numel() == 0:
        return
    shape = CacheShape.of(key_cache, layout)
    tokens, (blocks, rows), any_valid = harmless_writes(slot_mapping, shape)
    key, value = (
        new[tokens].where(any_valid, cache[0, 0] if layout == "NHD" else cache[0, :, 0]).contiguous()
        for new, cache in ((key, key_cache), (value, value_cache))
    )
    # The kernel computes token * block_size + row in 32 bits, so huge blocks take several launches.
    step = library.INDEX_LIMIT // shape.block_size
    with library.writing(key_cache, value_cache) as caches:
        for part in (slice(start, start + step) for start in range(0, len(tokens), step)):
            bounds = torch.arange(len(rows[part]) + 1, dtype=torch.int32, device=key.device)
            flashinfer.append_paged_kv_cache(
                key[part], value[part], bounds[:-1], rows[part], caches, blocks[part], bounds, rows[part] + 1, layout
            )
