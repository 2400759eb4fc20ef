"""What both versions of `flash_attn_with_kvcache` share. A cache without a table has a block for each sequence."""

from collections.abc import Sequence
from functools import partial
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from opreg.core.errors import InvalidInputError
from opreg.core.validation import need
from opreg.engines.flash_attn.options import Options, Queries, attend_in_ranges, one_for_each
from opreg.ops.attention.batch import PagedBatch
from opreg.runtime.operators import attention, paged_attention


def as_int(lengths: Any) -> int:
    """For a `cache_seqlens` that is neither a tensor nor a plain int."""
    need(isinstance(lengths, Integral), "cache_seqlens", f"a {type(lengths).__name__}", "an int or a tensor")
    return int(lengths)


def attend_to_cache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    table: Tensor | None,
    lengths: int | Tensor | None,
    options: Options,
    is_complete: bool,
    return_lse: bool,
    window_size: Sequence[int],
    leftpad: Tensor | None,
    chunk: int = 0,
    bounds: Tensor | None = None,
    max_q_len: int | None = None,
) -> Any:
    """The output, and opreg's lse, which may be None without `return_lse`. With `bounds`, `q` is packed."""
    if lengths is None:
        lengths = k_cache.shape[1] * (1 if table is None else table.shape[-1])
    if not isinstance(lengths, Tensor):
        if table is None and bounds is None and k_cache.itemsize > 1:
            if not 0 <= lengths <= (room := k_cache.shape[1]):
                raise InvalidInputError(f"cache_seqlens is {lengths}, but must be from 0 to {room}, the cache's length")
            dense = partial(attention, q, k_cache[: q.shape[0], :lengths], v_cache[: q.shape[0], :lengths])
            if is_complete:
                return dense(**options, return_lse=True) if return_lse else (dense(**options), None)
            return attend_in_ranges(dense, options, Queries.batched(q, lengths), window_size, leftpad, chunk)
        lengths = one_for_each(lengths, q, bounds)
    if table is None:
        table = torch.arange(lengths.numel(), device=q.device).unsqueeze(-1)

    rows, is_plain = q, is_complete and not return_lse
    if bounds is None:
        max_q_len = q.shape[1]
        if max_q_len == 1 and is_plain:  # the usual decode step
            out = paged_attention(q.squeeze(1), k_cache, v_cache, PagedBatch(table, lengths), **options)
            return out.unsqueeze(1), None
        rows, bounds = q.flatten(0, 1), torch.arange(q.shape[0] + 1, device=q.device) * max_q_len
    attend = partial(paged_attention, rows, k_cache, v_cache, PagedBatch(table, lengths, bounds, max_q_len=max_q_len))
    lse = None
    if is_plain:
        out = attend(**options)
    elif is_complete:
        out, lse = attend(**options, return_lse=True)
    else:
        out, lse = attend_in_ranges(attend, options, Queries.packed(rows, bounds, lengths), window_size, leftpad, chunk)
    if rows is q:
        return out, lse
    return out.view(*q.shape[:-1], out.shape[-1]), None if lse is None else lse.view(q.shape[:-1])
