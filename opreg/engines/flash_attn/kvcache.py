"""FlashAttention-2's `flash_attn_with_kvcache`."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from opreg.core.errors import InvalidInputError
from opreg.engines.flash_attn.append import append, need_seen_blocks, need_slopes
from opreg.engines.flash_attn.cached import as_int, attend_to_cache
from opreg.engines.flash_attn.options import bad_shape, heads_first, need_indices, translate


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
    options, is_complete = translate(softmax_scale, causal, window_size, softcap, alibi_slopes)
    if num_splits == 1:
        options["batch_invariant"] = True
    if cache_leftpad is not None:
        is_complete = False
        need_indices("cache_leftpad", cache_leftpad, q, q.shape[0])
    table, lengths = block_table, cache_seqlens
    if cache_batch_idx is not None:
        if block_table is not None:
            raise InvalidInputError("cache_batch_idx cannot be given with block_table; index the table instead")
        need_indices("cache_batch_idx", cache_batch_idx, q)
        table = cache_batch_idx.unsqueeze(-1)
    if not (lengths is None or isinstance(lengths, (Tensor, int))):
        lengths = as_int(lengths)

    if k is not None or v is not None or rotary_cos is not None or rotary_sin is not None:
        if alibi_slopes is not None:
            need_slopes(alibi_slopes, q)
        if block_table is not None and k is not None and lengths is not None:
            need_seen_blocks(q, k, k_cache, lengths, block_table, "block_table", window_size[0], cache_leftpad)
        advances = rotary_cos is None or options["causal"] or bool(max(window_size) >= 0)
        rotation = rotary_cos, rotary_sin, rotary_interleaved, advances
        q, kv_lens, rows = append(q, k, v, k_cache, v_cache, lengths, table, "block_table", *rotation)
        if table is None and isinstance(lengths, int) and k is not None:  # the keys in use are a slice of the cache
            lengths += k.shape[1]
        else:
            lengths, table = kv_lens, rows
    out, lse = attend_to_cache(
        q, k_cache, v_cache, table, lengths, options, is_complete, return_softmax_lse, window_size, cache_leftpad
    )
    return (out, heads_first(lse)) if return_softmax_lse else out
