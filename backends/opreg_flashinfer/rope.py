"""`rope`. The kernel gets a table of just the call's rows, with NaN for a position that has none."""

import math
from typing import Any

import torch
from torch import Tensor

from opreg import Call, registry
from opreg_flashinfer import library


def declines(call: Call) -> str | None:
    if call.key is None:
        return "rotates a query and a key together, and the call has no key"
    if call.cos_sin_cache.shape[1] % 32:
        return f"needs a rotary_dim that is a multiple of 32, not {call.cos_sin_cache.shape[1]}"
    for rows in (call.query, call.key) if call.positions.ndim == 2 and call.inplace else ():
        if rows.stride(0) != rows.shape[1] * rows.stride(1):
            return "needs the sequences of a batch to follow each other in memory"
    heads = sum(math.prod(rows.shape[call.positions.ndim :]) for rows in (call.query, call.key)) // call.head_size
    return library.declines_layout(call, call.head_size, "query", "key") or library.declines_heads(heads)


@registry.implement(
    "rope",
    backend="flashinfer",
    devices=["cuda"],
    dtypes=library.DTYPES,
    features=["strided"],
    graph_safe=True,
    symbolic=True,
    declines=declines,
    prepare=library.with_module("rope"),
)
def rope(
    flashinfer: Any,
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool = True,
    *,
    inplace: bool = False,
) -> tuple[Tensor, Tensor]:
    if not inplace:
        query, key = (rows.clone(memory_format=torch.contiguous_format) for rows in (query, key))
    if tokens := positions.numel():
        wanted = positions.flatten()
        safe = wanted.clamp(0, len(cos_sin_cache) - 1)
        table = cos_sin_cache[safe].float().where((safe == wanted)[:, None], torch.nan).contiguous()
        with library.writing(query.view(tokens, -1, head_size), key.view(tokens, -1, head_size)) as heads:
            rows = torch.arange(tokens, device=query.device)
            flashinfer.apply_rope_with_cos_sin_cache_inplace(rows, *heads, head_size, table, is_neox)
    return query, key
