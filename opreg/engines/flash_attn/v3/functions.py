"""FlashAttention-3's `flash_attn_func`, `flash_attn_varlen_func` and `flash_attn_qkvpacked_func`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from opreg.core.errors import InvalidInputError
from opreg.engines.flash_attn.options import Options, Queries, attend_in_ranges, bad_shape, need_indices, split_qkv
from opreg.engines.flash_attn.v3.descales import Descales
from opreg.engines.flash_attn.v3.options import heads_first, join_qv, need_joinable, translate_v3
from opreg.runtime.operators import attention


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Attention over a batch of equal lengths. The result is `[batch, seqlen_q, nheads, headdim_v]`.

    Query `i` stands at position `p = seqlen_k - seqlen_q + i`. One that sees no key gives 0.

    Args:
        q: `[batch, seqlen_q, nheads, headdim]`. If it is `float8_e4m3fn`, so are `k` and `v`, and the result is
            bfloat16.
        k: `[batch, seqlen_k, nheads_k, headdim]`, where `nheads_k` divides `nheads`.
        v: `[batch, seqlen_k, nheads_k, headdim_v]`.
        softmax_scale: Multiplies a score. The default is `headdim ** -0.5`; with `qv`, `headdim_v` counts too.
        causal: A query sees no key after `p`.
        qv: `[batch, seqlen_q, nheads, headdim_v]`. A score is then `q · k + qv · v`.
        q_descale: Float32 `[batch, nheads_k]`, by which a float8 `q` is multiplied.
        k_descale: The same for `k`.
        v_descale: The same for `v`.
        window_size: `(left, right)`. It sees the keys from `p - left` to `p + right`. A negative side has no limit.
        attention_chunk: If positive, it sees key `j` only if `j // attention_chunk == p // attention_chunk`.
        softcap: If positive, a score becomes `softcap * tanh(score / softcap)`.
        num_splits: Has no effect, since opreg shares the work out itself. Nor have `pack_gqa` and `sm_margin`.
        deterministic: Has no effect, since a call always gives the same bits.
        return_attn_probs: Return `(out, lse)`. The lse is `[batch, nheads, seqlen_q]`, and `-inf` where no key is seen.
    """
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        if tensor.ndim != 4:
            raise bad_shape(name, tensor, "batch, seqlen, nheads, headdim")
    options, is_complete, chunk = translate_v3(q, v, qv, softmax_scale, causal, window_size, attention_chunk, softcap)
    queries = None if is_complete else Queries.batched(q, k.shape[1])
    descales = Descales(q_descale, k_descale, v_descale)
    out, lse = _attend(q, k, v, qv, descales, options, queries, window_size, chunk, return_attn_probs)
    return (out, heads_first(lse)) if return_attn_probs else out


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | Tensor | None,
    max_seqlen_k: int | Tensor | None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Attention over sequences laid end to end. The options not listed here are those of `flash_attn_func`.

    Args:
        q: `[total_q, nheads, headdim]` or, without `cu_seqlens_q`, `[batch, seqlen_q, nheads, headdim]`.
        k: `[total_k, nheads_k, headdim]` or, without `cu_seqlens_k`, `[batch, seqlen_k, nheads_k, headdim]`.
        v: As `k`, with `headdim_v`.
        cu_seqlens_q: `[batch + 1]`, where each sequence's queries begin and end; or None.
        cu_seqlens_k: The same for its keys.
        max_seqlen_q: A hint. A wrong one costs only time. A tensor is not read, since that would synchronise.
        max_seqlen_k: The same for the keys.
        seqused_q: `[batch]`. Only so many of a sequence's first queries count. The others give 0.
        seqused_k: `[batch]`. Only so many of its first keys count.
        return_attn_probs: With `cu_seqlens_q`, the lse is `[nheads, total_q]`.
    """
    options, is_complete, chunk = translate_v3(q, v, qv, softmax_scale, causal, window_size, attention_chunk, softcap)
    rows, q_bounds = _packed("q", q, "cu_seqlens_q", cu_seqlens_q)
    keys, k_bounds = _packed("k", k, "cu_seqlens_k", cu_seqlens_k)
    if v.shape[:-1] != k.shape[:-1]:
        raise bad_shape("v", v, ", ".join(map(str, (*k.shape[:-1], "headdim_v"))))
    if q_bounds.shape != k_bounds.shape:
        raise InvalidInputError(f"q has {len(q_bounds) - 1} sequences, but k has {len(k_bounds) - 1}")
    options["cu_seqlens_q"], options["cu_seqlens_k"] = q_bounds, k_bounds
    options["max_q_len"] = max_seqlen_q if isinstance(max_seqlen_q, int) else None
    options["max_kv_len"] = max_seqlen_k if isinstance(max_seqlen_k, int) else None
    is_invalid = queries = None
    if seqused_q is not None or seqused_k is not None:
        used_q, too_many_queries = _used("seqused_q", seqused_q, q_bounds)
        used_k, too_many_keys = _used("seqused_k", seqused_k, k_bounds)
        queries = Queries.of_used(rows, q_bounds, used_q, used_k)
        is_invalid = pad(too_many_queries | too_many_keys, (0, 1))[queries.sequence, None]
    elif not is_complete:
        queries = Queries.packed(rows, q_bounds, k_bounds.diff())
    qv, descales = None if qv is None else qv.flatten(0, -3), Descales(q_descale, k_descale, v_descale)
    out, lse = _attend(
        rows, keys, v.flatten(0, -3), qv, descales, options, queries, window_size, chunk, return_attn_probs
    )
    if is_invalid is not None:
        out, lse = out.masked_fill(is_invalid[..., None], torch.nan), lse.masked_fill(is_invalid, torch.nan)
    if cu_seqlens_q is None:
        out = out.unflatten(0, q.shape[:2])
    return (out, heads_first(lse.view(q.shape[:-1]))) if return_attn_probs else out


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` on `qkv`: `[batch, seqlen, 3, nheads, headdim]`, or with grouped heads
    `[batch, seqlen, num_heads_q + 2 * nheads_k, headdim]`."""
    q, k, v = split_qkv(qkv, num_heads_q)
    options = q_descale, k_descale, v_descale, window_size, attention_chunk, softcap
    return flash_attn_func(q, k, v, softmax_scale, causal, None, *options, return_attn_probs=return_attn_probs)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    qv: Tensor | None,
    descales: Descales,
    options: Options,
    queries: Queries | None,
    window_size: Sequence[int],
    chunk: int,
    return_lse: bool,
) -> Any:
    """The output, and the lse if it is asked for or comes anyway."""
    factor = None
    if k.itemsize == 1 or q.itemsize == 1 or any(each is not None for each in descales):
        descales.check(q, k, v, options.get("cu_seqlens_q"))
        q, factor = descales.fold(q, options.get("cu_seqlens_q"))
        k, v = k.to(q.dtype), v.to(q.dtype)  # `attention` takes no float8
    if qv is not None:
        need_joinable(k, v)
        q, k, v = join_qv(q, qv, k, v)
    if queries is not None:
        out, lse = attend_in_ranges(partial(attention, q, k, v), options, queries, window_size, chunk=chunk)
    elif return_lse:
        out, lse = attention(q, k, v, **options, return_lse=True)
    else:
        out, lse = attention(q, k, v, **options), None
    return out if factor is None else (out * factor).to(out.dtype), lse


def _packed(name: str, rows: Tensor, bounds_name: str, bounds: Tensor | None) -> tuple[Tensor, Tensor]:
    if rows.ndim != (4 if bounds is None else 3):
        raise bad_shape(name, rows, f"{'batch, seqlen' if bounds is None else 'total'}, nheads, headdim")
    if bounds is None:
        return rows.flatten(0, 1), torch.arange(rows.shape[0] + 1, device=rows.device) * rows.shape[1]
    need_indices(bounds_name, bounds, rows)
    if bounds.ndim != 1 or not bounds.numel():
        raise bad_shape(bounds_name, bounds, "batch + 1")
    return rows, bounds


def _used(name: str, used: Tensor | None, bounds: Tensor) -> tuple[Tensor, Tensor]:
    """Each sequence's rows that count, and whether it does not have so many. Only the CPU can raise for that."""
    lengths = bounds.diff()
    if used is None:
        return lengths, lengths < 0
    need_indices(name, used, bounds, lengths.shape[0])
    is_invalid = (used < 0) | (used > lengths)
    if used.is_cpu and not torch.compiler.is_compiling() and is_invalid.any():
        first = int(is_invalid.nonzero()[0])
        raise InvalidInputError(f"{name}[{first}] is {int(used[first])}, but must be from 0 to {int(lengths[first])}")
    return used, is_invalid
