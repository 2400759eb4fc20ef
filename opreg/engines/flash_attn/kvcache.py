"""`flash_attn_with_kvcache`. A cache without a block table is a paged one in which each sequence has one long block."""

from collections.abc import Sequence
from functools import partial
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from opreg.core.errors import InvalidInputError
from opreg.core.validation import need
from opreg.engines.flash_attn.append import append, check_before_writing, rotate
from opreg.engines.flash_attn.options import Queries, attend_in_ranges, bad_shape, heads_first, need_indices, translate
from opreg.ops.attention.batch import PagedBatch
from opreg.runtime.operators import attention, paged_attention


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Store `k` and `v` in the caches, if they are given, and attend to the caches. The result has no gradient.

    The options not listed here are those of `flash_attn_func`.

    Args:
        q: `[batch, seqlen_q, nheads, headdim]`.
        k_cache: `[rows, seqlen_cache, nheads_k, headdim]` or, with `block_table`, `[blocks, block_size, ...]`.
        v_cache: As `k_cache`.
        k: `[batch, seqlen_new, nheads_k, headdim]`, stored from position `cache_seqlens` on.
        v: As `k`.
        rotary_cos: `[positions, rotary_dim / 2]`. New token `i` is rotated at `cache_seqlens + i`, and so is query
            `i`. With neither `causal` nor a window, all queries are rotated at `cache_seqlens`.
        rotary_sin: As `rotary_cos`.
        cache_seqlens: An int or `[batch]`: the keys before the new ones, left padding included. The default is all.
        cache_batch_idx: `[batch]`, each sequence's row of the caches. By default, sequence `i` has row `i`.
        cache_leftpad: `[batch]`, how many keys at each sequence's start are padding.
        block_table: `[batch, max_blocks]`. A block may have any size.
        rotary_interleaved: Element `2i` pairs with `2i + 1`. Otherwise, `i` pairs with `i + rotary_dim / 2`.
        num_splits: With 1, keys are not split, so the result does not depend on the batch. Otherwise opreg chooses.
        return_softmax_lse: Return `(out, lse)`. The lse is `[batch, nheads, seqlen_q]`, and `inf` where no key is seen.
    """
    if q.ndim != 4:
        raise bad_shape("q", q, "batch, seqlen, nheads, headdim")
    if q.requires_grad or k_cache.requires_grad or v_cache.requires_grad:
        q, k_cache, v_cache = q.detach(), k_cache.detach(), v_cache.detach()
    batch, tokens, _, _ = q.shape
    options, is_complete = translate(softmax_scale, causal, window_size, softcap, alibi_slopes)
    if num_splits == 1:
        options["batch_invariant"] = True
    if cache_leftpad is not None:
        is_complete = False
        need_indices("cache_leftpad", cache_leftpad, q)
        if cache_leftpad.shape != (batch,):
            raise bad_shape("cache_leftpad", cache_leftpad, f"{batch}")
    if cache_batch_idx is not None and block_table is not None:
        raise InvalidInputError("cache_batch_idx cannot be given with block_table; index the table instead")
    table = block_table
    if table is None:
        table = (torch.arange(batch, device=q.device) if cache_batch_idx is None else cache_batch_idx).unsqueeze(-1)

    lengths = cache_seqlens
    if not (lengths is None or isinstance(lengths, (Tensor, int))):
        need(isinstance(lengths, Integral), "cache_seqlens", f"a {type(lengths).__name__}", "an int or a tensor")
        lengths = int(lengths)
    if k is not None and v is not None and lengths is not None:
        check_before_writing(q, k, v, k_cache, lengths, table, alibi_slopes)
        if k.requires_grad or v.requires_grad:
            k, v = k.detach(), v.detach()
        starts = _for_each(lengths, q).unsqueeze(1)
        positions = starts if k.shape[1] == 1 else starts + torch.arange(k.shape[1], device=q.device)
        if rotary_cos is not None or rotary_sin is not None:
            advances = options["causal"] or max(window_size) >= 0
            q, k = rotate(q, k, positions, starts, advances, rotary_cos, rotary_sin, rotary_interleaved)
        append(k, v, k_cache, v_cache, positions, table)
        lengths = lengths + k.shape[1]
    elif k is not None or v is not None or rotary_cos is not None or rotary_sin is not None:
        raise InvalidInputError("k, v and cache_seqlens must all be given to append, and rotary_cos needs all three")

    if tokens == 1 and is_complete and not return_softmax_lse and isinstance(lengths, Tensor):  # the usual decode step
        return paged_attention(q.squeeze(1), k_cache, v_cache, PagedBatch(table, lengths), **options).unsqueeze(1)

    room = table.shape[-1] * k_cache.shape[1]
    lengths = room if lengths is None else lengths
    attend: partial[Any]
    if block_table is None and cache_batch_idx is None and not isinstance(lengths, Tensor):
        if not 0 <= lengths <= room:
            raise InvalidInputError(f"cache_seqlens is {lengths}, but must be from 0 to {room}, the cache's length")
        attend = partial(attention, q, k_cache[:batch, :lengths], v_cache[:batch, :lengths])
        queries = None if is_complete else Queries.batched(q, lengths)
    else:
        kv_lens, bounds = _for_each(lengths, q), torch.arange(batch + 1, device=q.device) * tokens
        packed, sequences = q.flatten(0, 1), PagedBatch(table, kv_lens, bounds, max_q_len=tokens)
        attend = partial(paged_attention, packed, k_cache, v_cache, sequences)
        queries = None if is_complete else Queries.packed(packed, bounds, kv_lens)
    if queries is None:
        out, lse = attend(**options, return_lse=True)
    else:
        out, lse = attend_in_ranges(attend, options, queries, window_size, cache_leftpad)
    out = out.view(*q.shape[:-1], out.shape[-1])
    return (out, heads_first(lse.view(q.shape[:-1]))) if return_softmax_lse else out


def _for_each(lengths: int | Tensor, q: Tensor) -> Tensor:
    return lengths if isinstance(lengths, Tensor) else torch.full(q.shape[:1], lengths, device=q.device)
