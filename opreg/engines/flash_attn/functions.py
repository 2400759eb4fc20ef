"""`flash_attn_func` and `flash_attn_varlen_func`, and their forms for packed QKV and KV."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from opreg.core.batch import PagedBatch
from opreg.engines.flash_attn.options import Queries, attend_in_ranges, bad_shape, refusal, translate
from opreg.runtime.operators import attention, paged_attention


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
) -> Tensor:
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
        return_attn_probs: Must be false.
    """
    if dropout_p or return_attn_probs:
        raise refusal(dropout_p)
    if q.ndim != 4:
        raise bad_shape("q", q, "batch, seqlen, nheads, headdim")
    options, is_complete = translate(softmax_scale, causal, window_size, softcap, alibi_slopes)
    if is_complete:
        out: Tensor = attention(q, k, v, **options)
        return out
    return attend_in_ranges(partial(attention, q, k, v), options, Queries.batched(q, k.shape[1]), window_size)[0]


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
) -> Tensor:
    """Attention over sequences laid end to end. The options not listed here are those of `flash_attn_func`.

    Args:
        q: `[total_q, nheads, headdim]`.
        k: `[total_k, nheads_k, headdim]` or, with `block_table`, `[blocks, block_size, nheads_k, headdim]`.
        v: As `k`.
        cu_seqlens_q: `[batch + 1]`, where each sequence's queries begin and end.
        cu_seqlens_k: The same for its keys.
        max_seqlen_q: A hint. A wrong one costs only time. A tensor is not read, since that would synchronise.
        max_seqlen_k: The same for the keys.
        block_table: `[batch, max_blocks]`. With it, the call has no gradient.
    """
    if dropout_p or return_attn_probs:
        raise refusal(dropout_p)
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
        batch = PagedBatch(block_table, cu_seqlens_k.diff(), cu_seqlens_q, max_q_len=max_q_len, max_kv_len=max_kv_len)
        attend = partial(paged_attention, q, k, v, batch)
    if is_complete:
        out: Tensor = attend(**options)
        return out
    return attend_in_ranges(attend, options, Queries.packed(q, cu_seqlens_q, cu_seqlens_k.diff()), window_size)[0]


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
) -> Tensor:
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
) -> Tensor:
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
) -> Tensor:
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
) -> Tensor:
    """`flash_attn_varlen_func` on `kv`, `[total_k, 2, nheads_k, headdim]`."""
    k, v = _unpack("kv", kv, 4)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *options)


def _unpack(name: str, packed: Tensor, dims: int) -> tuple[Tensor, ...]:
    """One view for each letter of `name`."""
    if packed.ndim != dims or packed.shape[-3] != len(name):
        raise bad_shape(name, packed, f"{'batch, seqlen' if dims == 5 else 'total'}, {len(name)}, nheads, headdim")
    return packed.unbind(-3)
