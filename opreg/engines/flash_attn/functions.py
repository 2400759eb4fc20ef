"""`flash_attn_func` and `flash_attn_varlen_func`, and their forms for packed QKV and KV."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from opreg.engines.flash_attn.options import Queries, attend_in_ranges, bad_shape, heads_first, no_dropout, translate
from opreg.engines.flash_attn.paged import bind_paged
from opreg.runtime.operators import attention


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention over a batch of equal lengths. The result has the shape of `q`.

    Query `i` stands at position `p = seqlen_k - seqlen_q + i`. One that sees no key gives 0.

    Args:
        q: `[batch, seqlen_q, nheads, headdim]`.
        k: `[batch, seqlen_k, nheads_k, headdim]`, where `nheads_k` divides `nheads`.
        v: As `k`.
        dropout_p: Must be 0.
        softmax_scale: Multiplies `q · k`. The default is `headdim ** -0.5`.
        causal: A query sees no key after `p`.
        window_size: `(left, right)`. It sees the keys from `p - left` to `p + right`. A negative side has no limit.
        softcap: If positive, a score becomes `softcap * tanh(score / softcap)`.
        alibi_slopes: Float32 `[nheads]` or `[batch, nheads]`. Adds `-slope * abs(p - j)` to the score of key `j`.
        deterministic: Has no effect, since a call always gives the same bits.
        return_attn_probs: Return `(out, lse, probabilities)`. The lse is `[batch, nheads, seqlen_q]`, and `inf` where
            no key is seen. Without dropout the probabilities are empty, as in `flash_attn`.
    """
    if dropout_p:
        raise no_dropout(dropout_p)
    if q.ndim != 4:
        raise bad_shape("q", q, "batch, seqlen, nheads, headdim")
    options, is_complete = translate(softmax_scale, causal, window_size, softcap, alibi_slopes)
    if not is_complete:
        out, lse = attend_in_ranges(partial(attention, q, k, v), options, Queries.batched(q, k.shape[1]), window_size)
    elif return_attn_probs:
        out, lse = attention(q, k, v, **options, return_lse=True)
    else:
        return attention(q, k, v, **options)
    return (out, heads_first(lse), q.new_empty(0)) if return_attn_probs else out


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor,
    max_seqlen_k: int | Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """Attention over sequences laid end to end. The options not listed here are those of `flash_attn_func`.

    Args:
        q: `[total_q, nheads, headdim]`.
        k: `[total_k, nheads_k, headdim]` or, with `block_table`, `[blocks, block_size, nheads_k, headdim]`.
        v: As `k`.
        cu_seqlens_q: `[batch + 1]`, where each sequence's queries begin and end. The first need not begin at 0.
        cu_seqlens_k: The same for its keys.
        max_seqlen_q: A hint. A wrong one costs only time. A tensor is not read, since that would synchronise.
        max_seqlen_k: The same for the keys.
        return_attn_probs: The lse is `[nheads, total_q]`.
        block_table: `[batch, max_blocks]`.
    """
    if dropout_p:
        raise no_dropout(dropout_p)
    options, is_complete = translate(softmax_scale, causal, window_size, softcap, alibi_slopes)
    max_q_len = max_seqlen_q if isinstance(max_seqlen_q, int) else None
    max_kv_len = max_seqlen_k if isinstance(max_seqlen_k, int) else None
    attend: partial[Any]
    if block_table is None:
        options["cu_seqlens_q"] = cu_seqlens_q
        options["cu_seqlens_k"] = cu_seqlens_k
        options["max_q_len"] = max_q_len
        options["max_kv_len"] = max_kv_len
        attend = partial(attention, q, k, v)
    else:
        attend = bind_paged(q, k, v, block_table, cu_seqlens_q, cu_seqlens_k, max_q_len, max_kv_len)
    if not is_complete:
        out, lse = attend_in_ranges(attend, options, Queries.packed(q, cu_seqlens_q, cu_seqlens_k.diff()), window_size)
    elif return_attn_probs:
        out, lse = attend(**options, return_lse=True)
    else:
        return attend(**options)
    return (out, heads_first(lse), q.new_empty(0)) if return_attn_probs else out


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` on `qkv`, `[batch, seqlen, 3, nheads, headdim]`."""
    q, k, v = _unpack("qkv", qkv, 5)
    return flash_attn_func(
        q, k, v, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    )


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` on `kv`, `[batch, seqlen_k, 2, nheads_k, headdim]`."""
    k, v = _unpack("kv", kv, 5)
    return flash_attn_func(
        q, k, v, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    )


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int | Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` on `qkv`, `[total, 3, nheads, headdim]`."""
    q, k, v = _unpack("qkv", qkv, 4)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *options)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor,
    max_seqlen_k: int | Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` on `kv`, `[total_k, 2, nheads_k, headdim]`."""
    k, v = _unpack("kv", kv, 4)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *options)


def _unpack(name: str, packed: Tensor, dims: int) -> tuple[Tensor, ...]:
    """One view for each letter of `name`."""
    if packed.ndim != dims or packed.shape[-3] != len(name):
        raise bad_shape(name, packed, f"{'batch, seqlen' if dims == 5 else 'total'}, {len(name)}, nheads, headdim")
    return packed.unbind(-3)
