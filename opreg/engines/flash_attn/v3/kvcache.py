"""FlashAttention-3's `flash_attn_with_kvcache`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opreg.core.errors import InvalidInputError
from opreg.core.validation import need, need_range
from opreg.engines.flash_attn.append import append, need_seen_blocks
from opreg.engines.flash_attn.cached import as_int, attend_to_cache
from opreg.engines.flash_attn.options import bad_shape, count_sequences, need_indices
from opreg.engines.flash_attn.v3.descales import Descales
from opreg.engines.flash_attn.v3.options import heads_first, join_qv, need_joinable, translate_v3


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
    *,
    sinks: Tensor | None = None,
    ver: int = 3,
) -> Any:
    """Store `k` and `v` in the caches, if they are given, and attend to the caches. The result has no gradient.

    The options not listed here are those of `flash_attn_func`. `sinks` and `ver` are those of sgl-kernel's version.

    Args:
        q: `[batch, seqlen_q, nheads, headdim]` or, with `cu_seqlens_q`, `[total_q, nheads, headdim]`.
        k_cache: `[rows, seqlen_cache, nheads_k, headdim]` or, with `page_table`, `[pages, page_size, ...]`.
        v_cache: As `k_cache`, with `headdim_v`.
        k: `[batch, seqlen_new, nheads_k, headdim]` or, with `cu_seqlens_k_new`, `[total_new, nheads_k, headdim]`. It
            is stored from position `cache_seqlens` on.
        v: As `k`, with `headdim_v`.
        qv: As `q`, with `headdim_v`. The caches are copied, unless they are the views `latent[..., headdim_v:]` and
            `latent[..., :headdim_v]` of one tensor and the call is not compiled.
        rotary_cos: `[positions, rotary_dim / 2]`. New token `i` is rotated at `rotary_seqlens + i`, and so is query
            `i`. With no `causal`, window or chunk, all queries are rotated at `rotary_seqlens`.
        rotary_sin: As `rotary_cos`.
        cache_seqlens: An int or `[batch]`: the keys before the new ones, left padding included. The default is all.
        cache_batch_idx: `[batch]`, each sequence's row of `page_table` or, without one, of the caches.
        cache_leftpad: `[batch]`, how many keys at each sequence's start are padding.
        page_table: `[batch, max_pages]`. A page may have any size.
        cu_seqlens_q: `[batch + 1]` from 0, where each sequence's queries begin and end.
        cu_seqlens_k_new: The same for `k` and `v`. Without them it is not read.
        max_seqlen_q: A hint. A wrong one costs only time.
        rotary_seqlens: `[batch]`. The default is `cache_seqlens`.
        rotary_interleaved: Element `2i` pairs with `2i + 1`. Otherwise, `i` pairs with `i + rotary_dim / 2`.
        scheduler_metadata: Not read, since opreg's kernels make their own schedule.
        num_splits: With 1, keys are not split, so the result does not depend on the batch. Otherwise opreg chooses.
        return_softmax_lse: Return `(out, lse, out_accum, lse_accum)`. The lse is `[batch, nheads, seqlen_q]` or
            `[nheads, total_q]`, and `-inf` where no key is seen. The last two are empty.
        sinks: `[nheads]`, in float32 or the result's dtype: one more logit for each head, with no value.
        ver: 3 or 4. Both mean the same attention.
    """
    bounds, table, lengths = cu_seqlens_q, page_table, cache_seqlens
    if q.ndim != (4 if bounds is None else 3):
        raise bad_shape("q", q, f"{'batch, seqlen' if bounds is None else 'total_q'}, nheads, headdim")
    if k_cache.ndim != 4:
        raise bad_shape("k_cache", k_cache, "rows, seqlen, nheads_k, headdim")
    need(ver in (3, 4), "ver", ver, "3 or 4")
    if q.requires_grad or k_cache.requires_grad or v_cache.requires_grad:
        q, k_cache, v_cache = q.detach(), k_cache.detach(), v_cache.detach()
    options, is_complete, chunk = translate_v3(
        q, v_cache, qv, softmax_scale, causal, window_size, attention_chunk, softcap
    )
    if num_splits == 1:
        options["batch_invariant"] = True
    if sinks is not None:
        options["sinks"] = _checked_sinks(sinks, q)
    if cache_leftpad is not None:
        is_complete = False
        need_indices("cache_leftpad", cache_leftpad, q, count_sequences(q, bounds))
    if cache_batch_idx is not None:
        need_indices("cache_batch_idx", cache_batch_idx, q, count_sequences(q, bounds))
        table = cache_batch_idx.unsqueeze(-1) if table is None else _rows_of(table, cache_batch_idx)
    if not (lengths is None or isinstance(lengths, (Tensor, int))):
        lengths = as_int(lengths)
    if qv is not None:
        need_joinable(k_cache, v_cache)
    descales, factor = None, None
    if q.itemsize == 1 or q_descale is not None or k_descale is not None or v_descale is not None:
        descales = Descales(q_descale, k_descale, v_descale)
        descales.check(q, k_cache, v_cache, bounds)

    if k is not None or v is not None or rotary_cos is not None or rotary_sin is not None:
        if page_table is not None and table is not None and k is not None and lengths is not None:
            seen = window_size[0], cache_leftpad, chunk, bounds, cu_seqlens_k_new
            need_seen_blocks(q, k, k_cache, lengths, table, "page_table", *seen)
        wide = q
        if descales is not None and k is not None and v is not None:
            wide, k, v = _widened(q, k, v, k_cache)
        advances = rotary_cos is None or options["causal"] or bool(chunk or max(window_size) >= 0)
        rotation = rotary_cos, rotary_sin, rotary_interleaved, advances, None if rotary_cos is None else rotary_seqlens
        rotated, lengths, table = append(
            wide, k, v, k_cache, v_cache, lengths, table, "page_table", *rotation, bounds, cu_seqlens_k_new
        )
        q = q if rotary_cos is None else rotated
    if descales is not None:
        if (scales := descales.as_options(q)) is None:
            q, factor = descales.fold(q, bounds)
        else:
            options |= scales
    if qv is not None:
        q, k_cache, v_cache = join_qv(q, qv.detach(), k_cache, v_cache)

    hint = max(max_seqlen_q, 0) if isinstance(max_seqlen_q, int) else None
    masks = window_size, cache_leftpad, chunk
    out, lse = attend_to_cache(
        q, k_cache, v_cache, table, lengths, options, is_complete, return_softmax_lse, *masks, bounds, hint
    )
    if factor is not None:
        out = (out * factor).to(out.dtype)
    return (out, heads_first(lse), lse.new_empty(0), lse.new_empty(0)) if return_softmax_lse else out


def _checked_sinks(sinks: Tensor, q: Tensor) -> Tensor:
    """Attention would refuse them only after the caches have changed."""
    dtype, heads = torch.bfloat16 if q.itemsize == 1 else q.dtype, q.shape[-2]
    if sinks.dtype not in (torch.float32, dtype) or sinks.shape != (heads,) or sinks.device != q.device:
        raise InvalidInputError(f"sinks must be of shape [{heads}], in float32 or {dtype}, on {q.device}")
    return sinks.detach() if sinks.requires_grad else sinks


def _rows_of(table: Tensor, rows: Tensor) -> Tensor:
    """On a GPU, a row that does not exist names a page that does not either, so its sequence fails alone."""
    need_indices("page_table", table, rows)
    if table.ndim != 2 or not table.shape[0]:
        raise bad_shape("page_table", table, "rows, max_pages")
    if rows.is_cpu and not torch.compiler.is_compiling():
        need_range("cache_batch_idx", rows, 0, len(table) - 1, f"page_table has {len(table)} rows")
    inside = rows.clamp(0, table.shape[0] - 1)
    return table[inside].masked_fill((inside != rows)[:, None], torch.iinfo(torch.int32).max)


def _widened(q: Tensor, k: Tensor, v: Tensor, k_cache: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """`kv_cache_append` takes no float8 rows. Widening is exact, so they are still stored as given."""
    if not k.dtype == v.dtype == k_cache.dtype:
        came = f"k and v are {k.dtype} and {v.dtype}"
        raise InvalidInputError(f"{came}, but with a float8 q or a descale must be {k_cache.dtype}, like the caches")
    dtype = torch.bfloat16 if q.itemsize == 1 else q.dtype
    return q.to(dtype), k.to(dtype), v.to(dtype)
