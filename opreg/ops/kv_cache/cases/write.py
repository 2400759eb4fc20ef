"""Cases of `kv_cache_write`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opreg.core.inputs import Inputs
from opreg.core.spec import Arguments, Case
from opreg.core.workload import Workload
from opreg.ops.makers import fused, misaligned, projected, spread

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def destination(
    inputs: Inputs,
    tokens: int,
    heads: int,
    sizes: tuple[int, int],
    *,
    blocks: int = 5,
    block_size: int = 16,
    layout: str = "NHD",
    cache_dtype: torch.dtype | None = None,
    slots: Sequence[int] | None = None,
    index: torch.dtype = torch.int64,
    **options: Any,
) -> Arguments:
    """Empty caches, and a slot in them for each token."""
    middle = (block_size, heads) if layout == "NHD" else (heads, block_size)
    key_cache, value_cache = (inputs.empty(blocks, *middle, size, dtype=cache_dtype) for size in sizes)
    mapping = inputs.distinct(blocks * block_size, tokens, index) if slots is None else inputs.indices(slots, index)
    return {"key_cache": key_cache, "value_cache": value_cache, "slot_mapping": mapping, "layout": layout} | options


def call(
    inputs: Inputs, tokens: int = 8, heads: int = 4, sizes: tuple[int, int] = (128, 128), **keywords: Any
) -> Arguments:
    key, value = (inputs.normal(tokens, heads, size) for size in sizes)
    return {"key": key, "value": value} | destination(inputs, tokens, heads, sizes, **keywords)


def head_scales(inputs: Inputs, heads: int) -> dict[str, Tensor]:
    """One scale for each key head, and one tensor for all value heads."""
    per_head = inputs.tensor([0.3 + 0.17 * head for head in range(heads)], torch.float32)
    return {"k_scale": per_head, "v_scale": inputs.tensor([1.7], torch.float32)}


def _views(inputs: Inputs) -> Arguments:
    _, key, value = fused(inputs, 8, 128, 8, 4, 4)
    key_cache, value_cache = inputs.empty(5, 2, 16, 4, 128).unbind(1)
    return call(inputs) | {"key": key, "value": value, "key_cache": key_cache, "value_cache": value_cache}


def _tensor_scales(inputs: Inputs, **keywords: Any) -> Arguments:
    return call(inputs, **keywords) | head_scales(inputs, 4)


def _float8_edges(inputs: Inputs, cache_dtype: torch.dtype, **scales: Any) -> Arguments:
    """Every float8 value, the ties halfway between them, and values beyond the finite range."""
    codes = torch.arange(256, dtype=torch.uint8).view(cache_dtype).float()
    beyond = torch.tensor([1e5, -1e5, 6e4, -6e4, 465.0, 1e-7, torch.inf, -torch.inf]).repeat(32)
    rows = torch.stack([codes, (codes + codes.roll(1)) / 2, codes * 1.07, beyond]).view(2, 4, 128)
    arguments = call(inputs, 2, cache_dtype=cache_dtype, **scales)
    return arguments | {"key": inputs.tensor(rows), "value": inputs.tensor(-rows)}


def _past_32_bit_offsets(inputs: Inputs) -> Arguments:
    blocks = 2**17 + 1
    return call(inputs, 2, 8, blocks=blocks, slots=[blocks * 16 - 1, 3], index=torch.int32)


KV_CACHE_WRITE = (
    Case("plain", call),
    Case("padding slot", partial(call, tokens=3, slots=[79, -1, -(2**40)])),
    Case("only padding", partial(call, tokens=2, slots=[-1, -1], index=torch.int32)),
    Case("rows beyond the mapping", partial(call, slots=[3, 17, 0, 40, 9])),
    Case("HND", partial(call, tokens=2, heads=8, sizes=(64, 64), layout="HND", slots=[17, 62])),
    Case("HND, H equal to the block size", partial(call, heads=16, sizes=(64, 64), layout="HND")),
    Case("block size 7", partial(call, heads=3, sizes=(96, 96), block_size=7, index=torch.int32)),
    Case("one head of 46", partial(call, tokens=2, heads=1, sizes=(46, 46), slots=[17, 2])),
    Case("narrower values", partial(call, sizes=(192, 128))),
    Case("views of one QKV and one cache", _views),
    Case("misaligned", misaligned(call)),
    Case("gaps between lanes", spread(call)),
    Case("e4m3", partial(call, cache_dtype=E4M3, k_scale=0.3, v_scale=2.0), replay=True),
    Case("e5m2, tensor scales, HND", partial(_tensor_scales, cache_dtype=E5M2, layout="HND")),
    Case("e4m3, odd size, gaps", spread(partial(_tensor_scales, cache_dtype=E4M3, sizes=(7, 5)))),
    Case("e4m3 ties and overflow", partial(_float8_edges, cache_dtype=E4M3)),
    Case("e5m2 ties and overflow", partial(_float8_edges, cache_dtype=E5M2)),
    Case("e4m3 ties after division", partial(_float8_edges, cache_dtype=E4M3, k_scale=1.07, v_scale=3.0)),
    Case("zero tokens", partial(call, tokens=0)),
    Case("bad slots", partial(call, tokens=4, slots=[5, 80, 2**32 + 1, 6]), bad_indices=True),
    Case("70000 tokens", partial(call, tokens=70000, heads=1, sizes=(64, 64), blocks=4400), large=True),
    Case("3000 tokens, e4m3", partial(call, tokens=3000, blocks=200, cache_dtype=E4M3, k_scale=0.011), large=True),
    Case("past 32-bit offsets", _past_32_bit_offsets, dtypes=[torch.float16], large=True),
)


def model_destination(inputs: Inputs, model: Workload) -> Arguments:
    return destination(
        inputs,
        model.tokens,
        model.kv_heads,
        model.sizes,
        blocks=model.tokens // model.block_size + 8,
        block_size=model.block_size,
        layout=model.layout,
        cache_dtype=model.cache_dtype,
    )


def workload(inputs: Inputs, model: Workload) -> Arguments:
    _, key, value = projected(inputs, model)
    return {"key": key, "value": value} | model_destination(inputs, model)
