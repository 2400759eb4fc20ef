"""Rotating a step's new tokens and storing them, with `kv_cache_append`. No index is read on the host."""

from collections.abc import Iterable
from contextlib import suppress
from itertools import pairwise, repeat

import torch
from torch import Tensor

from opreg.core.errors import InvalidInputError
from opreg.core.validation import is_plain, need_range
from opreg.engines.flash_attn.options import bad_shape, need_indices, one_for_each
from opreg.engines.flash_attn.rotation import need_angles
from opreg.runtime.operators import kv_cache_append


def append(
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    k_cache: Tensor,
    v_cache: Tensor,
    lengths: int | Tensor | None,
    table: Tensor | None,
    table_name: str,
    cos: Tensor | None,
    sin: Tensor | None,
    interleaved: bool,
    advances: bool,
    rotary_seqlens: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The query as attention takes it, the new lengths, and the table.

    The operator checks the query too, so that attention cannot refuse it once the caches have changed.
    """
    if k is None or v is None or lengths is None:
        raise InvalidInputError("k, v and cache_seqlens must all be given to append, and rotary_cos needs all three")
    if k.requires_grad or v.requires_grad:
        k, v = k.detach(), v.detach()
    if cos is not None and sin is not None and (cos.requires_grad or sin.requires_grad):
        cos, sin = cos.detach(), sin.detach()
    if not isinstance(lengths, Tensor):
        lengths = one_for_each(lengths, q, cu_seqlens_q)
    try:
        rotated, kv_lens, own_blocks = kv_cache_append(
            k,
            v,
            k_cache,
            v_cache,
            lengths,
            table,
            query=q,
            cu_seqlens_q=cu_seqlens_q,
            cu_seqlens_k=cu_seqlens_k,
            rotary_cos=cos,
            rotary_sin=sin,
            rotary_seqlens=rotary_seqlens,
            is_neox=not interleaved,
            queries_advance=advances,
        )
    except InvalidInputError as error:
        names = f"{table_name} or cache_batch_idx"
        if cu_seqlens_q is None and cu_seqlens_k is None:
            _name_the_fault(q, k, v, k_cache, lengths, table, names)
        if cos is not None or sin is not None:
            need_angles(("rotary_cos", "rotary_sin"), cos, sin)
        message = str(error).replace("block_table", names).replace("cu_seqlens_k", "cu_seqlens_k_new")
        raise InvalidInputError(message) from None
    return q if rotated is None else rotated, kv_lens, own_blocks if table is None else table


def need_seen_blocks(
    q: Tensor,
    k: Tensor,
    k_cache: Tensor,
    lengths: int | Tensor,
    table: Tensor,
    table_name: str,
    window_left: int,
    leftpad: Tensor | None,
    chunk: int = 0,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
) -> None:
    """On the CPU, attention would refuse a missing block among the earlier keys only after the caches have changed."""
    if torch.compiler.is_compiling() or not (isinstance(table, Tensor) and table.is_cpu and is_plain(table)):
        return
    with suppress(RuntimeError, TypeError, IndexError, AttributeError):  # a wrong shape or type, which `append` names
        blocks, size = k_cache.shape[0], k_cache.shape[1] or 1
        lengths_before = lengths.tolist() if isinstance(lengths, Tensor) else repeat(lengths)
        pads = repeat(0) if leftpad is None else leftpad.tolist()
        sequences = table.tolist(), lengths_before, _counts(q, cu_seqlens_q), _counts(k, cu_seqlens_k), pads
        for row, earlier, queries, new, pad in zip(*sequences, strict=False):
            first_query = earlier + new - queries
            in_window = first_query - window_left if window_left >= 0 else 0
            start = max(0, pad, in_window, first_query - (first_query - pad) % chunk if chunk else 0)
            seen = row[start // size : -(-earlier // size)] if queries and start < earlier else []
            if seen and not 0 <= min(seen) <= max(seen) < blocks:
                need_range(table_name, torch.tensor(seen), 0, blocks - 1, f"the cache has {blocks} blocks")


def _counts(rows: Tensor, bounds: Tensor | None) -> Iterable[int]:
    """Of each sequence's rows."""
    return repeat(rows.shape[1]) if bounds is None else (stop - start for start, stop in pairwise(bounds.tolist()))


def _name_the_fault(
    q: Tensor, k: Tensor, v: Tensor, k_cache: Tensor, lengths: Tensor, table: Tensor | None, table_names: str
) -> None:
    """The usual faults in FlashAttention's words. Only a call that the operator has refused pays for these checks."""
    if k_cache.ndim != 4:
        raise bad_shape("k_cache", k_cache, "rows, seqlen, nheads_k, headdim")
    batch, _, heads, size = q.shape
    _, _, kv_heads, kv_size = k_cache.shape
    if not kv_heads or heads % kv_heads or size != kv_size:
        raise bad_shape("q", q, f"batch, seqlen, a multiple of {kv_heads}, {kv_size}")
    if q.dtype != k.dtype or q.device != k.device:
        raise InvalidInputError(f"q is {q.dtype} on {q.device}, but k is {k.dtype} on {k.device}")
    if k.ndim != 4 or k.shape[0] != batch or v.shape[:-1] != k.shape[:-1]:
        raise InvalidInputError(
            f"k and v are of shapes {list(k.shape)} and {list(v.shape)}, "
            f"but both must be of shape [{batch}, seqlen_new, nheads_k, headdim]"
        )
    need_indices("cache_seqlens", lengths, q, batch)
    if table is not None:
        need_indices(table_names, table, q)
        if table.ndim != 2 or table.shape[0] != batch or not table.shape[1]:
            raise InvalidInputError(f"{table_names} must have one row for each of the {batch} sequences")


def need_slopes(slopes: Tensor, q: Tensor) -> None:
    """What attention would refuse only after the caches have changed."""
    batch, _, heads, _ = q.shape
    if slopes.dtype != torch.float32 or slopes.device != q.device or slopes.shape not in ((heads,), (batch, heads)):
        raise InvalidInputError(f"alibi_slopes must be float32 [{heads}] or [{batch}, {heads}], on {q.device}")
