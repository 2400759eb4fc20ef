"""Cases of `kv_cache_write`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opreg.core.inputs import Inputs
from opreg.core.spec import Arguments, Case
from opreg.ops.kv_cache.allocation import shape_of_cache
from opreg.ops.makers import fused, misaligned, projected, spread
from opreg.ops.workload import Workload
from opreg_reference.formats import FORMATS, Coding, codings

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
    key_cache, value_cache = (
        inputs.empty(
            *shape_of_cache(blocks, block_size, heads, size, layout, coding),
            dtype=torch.uint8 if coding else cache_dtype,
        )
        for size, coding in zip(sizes, codings(options.get("kv_format")), strict=True)
    )
    mapping = inputs.distinct(blocks * block_size, tokens, index) if slots is None else inputs.indices(slots, index)
    return {"key_cache": key_cache, "value_cache": value_cache, "slot_mapping": mapping, "layout": layout} | options


def call(
    inputs: Inputs, tokens: int = 8, heads: int = 4, sizes: tuple[int, int] = (128, 128), **keywords: Any
) -> Arguments:
    key, value = (inputs.normal(tokens, heads, size) for size in sizes)
    return {"key": key, "value": value} | destination(inputs, tokens, heads, sizes, **keywords)


def packed(inputs: Inputs, rows: Tensor, coding: Coding) -> Tensor:
    """A cache that holds `rows`, which are `[blocks, block_size, H, D]`."""
    blocks, block_size, heads, size = rows.shape
    cache = inputs.empty(*shape_of_cache(blocks, block_size, heads, size, None, coding), dtype=torch.uint8)
    for part, stored in zip(coding.split(cache), coding.encode(rows), strict=True):
        part.copy_(stored)
    return cache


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


def extreme_rows(inputs: Inputs, size: int) -> Tensor:
    """`[12, 1, size]`: zeros, constants, outliers, the ends of the dtype's range, and rows that are not finite."""
    rows, info = inputs.normal(12, 1, size), torch.finfo(inputs.dtype)
    rows[0], rows[1], rows[2], rows[3] = 0.0, -0.0, -3.0, info.max
    rows[4, 0, 5], rows[5, 0, 7], rows[6, 0, 9] = 6e4, torch.nan, -torch.inf
    rows[7] = rows[7].sign() * info.max
    rows[8] *= info.tiny
    rows[9] += 1000
    rows[10] = torch.arange(size, device=inputs.device) / 2  # which has ties
    return rows


def _extremes(inputs: Inputs) -> Arguments:
    return call(inputs, 12, 1, kv_format="k8v4") | {name: extreme_rows(inputs, 128) for name in ("key", "value")}


def in_one_pool(inputs: Inputs, arguments: Arguments) -> Arguments:
    """As in vLLM: each head of a block has its packed keys, and then its values."""
    caches = {name: arguments[name] for name in ("key_cache", "value_cache")}
    slabs = [cache.flatten(2) for cache in caches.values()]
    parts = inputs.tensor(torch.cat(slabs, dim=2), torch.uint8).split([slab.shape[2] for slab in slabs], dim=2)
    return arguments | {name: part.view(cache.shape) for (name, cache), part in zip(caches.items(), parts, strict=True)}


def _past_32_bit_offsets(inputs: Inputs) -> Arguments:
    blocks = 2**17 + 1
    return call(inputs, 2, 8, blocks=blocks, slots=[blocks * 16 - 1, 3], index=torch.int32)


_packed = partial(Case, dtypes=[torch.float32, torch.bfloat16])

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
    Case("gaps between channels", spread(call)),
    Case("e4m3", partial(call, cache_dtype=E4M3, k_scale=0.3, v_scale=2.0), replay=True),
    Case("e5m2, tensor scales, HND", partial(_tensor_scales, cache_dtype=E5M2, layout="HND")),
    Case("e4m3, odd size, gaps", spread(partial(_tensor_scales, cache_dtype=E4M3, sizes=(7, 5)))),
    Case("e4m3 ties and overflow", partial(_float8_edges, cache_dtype=E4M3)),
    Case("e5m2 ties and overflow", partial(_float8_edges, cache_dtype=E5M2)),
    Case("e4m3 ties after division", partial(_float8_edges, cache_dtype=E4M3, k_scale=1.07, v_scale=3.0)),
    *(Case(name, partial(call, kv_format=name), replay=True) for name in FORMATS),
    Case("k8v4, extremes", _extremes),
    _packed("k8v4, one pool", lambda inputs: in_one_pool(inputs, call(inputs, slots=[79, -1, 3], kv_format="k8v4"))),
    _packed("int4, heads of 96 and 32", partial(call, heads=3, sizes=(96, 32), block_size=7, kv_format="int4")),
    _packed("int4, heads of 512", partial(call, heads=1, sizes=(512, 512), block_size=1, tokens=3, kv_format="int4")),
    _packed("k8v4, misaligned", misaligned(partial(call, kv_format="k8v4"))),
    _packed("k8v4, gaps between elements", spread(partial(call, kv_format="k8v4"))),
    _packed("k8v4, bad slots", partial(call, tokens=3, slots=[5, 80, 2**32 + 1], kv_format="k8v4"), bad_indices=True),
    Case("3000 tokens, k8v4", partial(call, tokens=3000, blocks=200, kv_format="k8v4"), large=True),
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
        kv_format=model.kv_format,
    )


def workload(inputs: Inputs, model: Workload) -> Arguments:
    _, key, value = projected(inputs, model)
    return {"key": key, "value": value} | model_destination(inputs, model)
