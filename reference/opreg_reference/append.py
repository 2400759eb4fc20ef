"""Appending tokens to the sequences of a paged cache, as FlashAttention's `flash_attn_with_kvcache` does."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from opreg_reference.kv_cache import kv_cache_write
from opreg_reference.locate import block_at, ends_of
from opreg_reference.rope import rotate

Appended = tuple[Tensor | None, Tensor, Tensor | None]


def kv_cache_append(
    key: Tensor,
    value: Tensor | None,
    key_cache: Tensor,
    value_cache: Tensor | None,
    cache_seqlens: Tensor,
    block_table: Tensor | None = None,
    *,
    query: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    rotary_seqlens: Tensor | None = None,
    is_neox: bool = True,
    queries_advance: bool = True,
) -> tuple[Tensor | None, Tensor, Tensor | None]:
    """Rotate new tokens and store them behind their sequences' keys, in one launch that finds their slots too.

    It serves `flash_attn_with_kvcache`. An engine that knows its slots has more options in `rope_kv_write`.

    Args:
        key: `[B, S, Hk, D]` or, with `cu_seqlens_k`, `[T, Hk, D]`.
        value: Like `key`, with a last dimension `Dv` of its own; or None, to store only keys.
        key_cache: `[blocks, block_size, Hk, D]`, in the key's dtype or in float8, with a scale of 1.
        value_cache: `[blocks, block_size, Hk, Dv]`, in the dtype of `key_cache`; None if `value` is.
        cache_seqlens: Integers `[B]`. A sequence's new token `i` is stored at position `cache_seqlens + i`.
        block_table: Integers `[B, max_blocks]`. Without it, sequence `i` has just block `i`.
        query: `[B, Sq, Hq, D]` or, with `cu_seqlens_q`, `[Tq, Hq, D]`. It must fit the keys, and is not changed.
        cu_seqlens_q: Integers `[B + 1]` from 0, where each sequence's queries begin and end. Later rows are padding.
        cu_seqlens_k: The same for its new keys and values.
        rotary_cos: `[max_position, rotary_dim / 2]`, in float32 or the key's dtype; or None, to rotate nothing.
        rotary_sin: Like `rotary_cos`.
        rotary_seqlens: Integers `[B]`. Key `i` and query `i` are rotated at `rotary_seqlens + i`. The default is
            `cache_seqlens`.
        is_neox: As for `rope`.
        queries_advance: If false, all of a sequence's queries are rotated at `rotary_seqlens`.

    Returns:
        What `paged_attention` needs next: the rotated query, or None if none is rotated; the new lengths, int64 `[B]`;
        and the table `[B, 1]` that stands for a missing `block_table`, or None.

    Examples:
        >>> import torch, opreg
        >>> cache, key = torch.zeros(2, 3, 1, 1), torch.tensor([7.0, 8.0]).view(2, 1, 1, 1)
        >>> _, kv_lens, table = opreg.kv_cache_append(key, None, cache, None, torch.tensor([2, 0]))
        >>> cache.flatten().tolist(), kv_lens.tolist(), table.tolist()
        ([0.0, 0.0, 7.0, 8.0, 0.0, 0.0], [3, 1], [[0], [1]])
    """
    starts = cache_seqlens if rotary_seqlens is None else rotary_seqlens
    slots, rotated = slots_of(key, key_cache, cache_seqlens, block_table, cu_seqlens_k), None
    if rotary_cos is not None and rotary_sin is not None:
        key = rotated_rows(key, cu_seqlens_k, starts, True, rotary_cos, rotary_sin, is_neox)
        if query is not None:
            rotated = rotated_rows(query, cu_seqlens_q, starts, queries_advance, rotary_cos, rotary_sin, is_neox)
    for rows, cache in ((key, key_cache), (value, value_cache)):
        if rows is not None and cache is not None:
            kv_cache_write(rows.flatten(0, -3), rows.flatten(0, -3), cache, cache, slots)
    return rotated, *lengths_and_table(key, cache_seqlens, block_table, cu_seqlens_k)


def positions_of(rows: Tensor, bounds: Tensor | None, starts: Tensor, advances: bool = True) -> tuple[Tensor, ...]:
    """Each row's sequence, its position, and whether it is no padding: all `[T]`."""
    sequences = starts.shape[0]
    if bounds is None:
        row = torch.arange(sequences * rows.shape[1], device=rows.device)
        sequence, index = row // max(rows.shape[1], 1), row % max(rows.shape[1], 1)
    else:
        row = torch.arange(rows.shape[0], device=rows.device)
        sequence = torch.searchsorted(ends_of(bounds, starts), row, right=True)
        index = row - bounds[sequence]
    return sequence, pad(starts, (0, 1))[sequence] + index * advances, (sequence < sequences) & (index >= 0)


def slots_of(key: Tensor, cache: Tensor, starts: Tensor, table: Tensor | None, bounds: Tensor | None) -> Tensor:
    """Padding and tokens with a negative block get a negative slot. A token without room gets one past the cache."""
    blocks, block_size = cache.shape[:2]
    sequence, position, is_real = positions_of(key, bounds, starts)
    block = block_at(_own_blocks(starts) if table is None else table, sequence, position, block_size, missing=blocks)
    return torch.where(is_real, block.clamp(-1, blocks) * block_size + position % block_size, -1)


def rotated_rows(
    rows: Tensor, bounds: Tensor | None, starts: Tensor, advances: bool, cos: Tensor, sin: Tensor, is_neox: bool
) -> Tensor:
    """Padding stays as it is, and a position outside the tables gives NaN."""
    _, position, is_real = positions_of(rows, bounds, starts, advances)
    inside, heads = position.clamp(0, cos.shape[0] - 1), rows.flatten(0, -3)
    cos, sin = (table[inside].float().masked_fill((inside != position)[:, None], torch.nan) for table in (cos, sin))
    rotated = rotate(heads.float(), cos, sin, is_neox).to(rows.dtype)
    return rotated.where(is_real[:, None, None], heads).contiguous().view(rows.shape)


def lengths_and_table(
    key: Tensor, starts: Tensor, table: Tensor | None, bounds: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    lengths = starts.long() + (key.shape[1] if bounds is None else bounds.long().diff())
    return lengths, _own_blocks(starts) if table is None else None


def empty_results(
    cache_seqlens: Tensor, block_table: Tensor | None, query: Tensor | None, rotary_cos: Tensor | None, **_: Any
) -> Appended:
    """Room for the results of `kv_cache_append`."""
    kv_lens = torch.empty_like(cache_seqlens, dtype=torch.int64)
    return (
        None if query is None or rotary_cos is None else torch.empty_like(query, memory_format=torch.contiguous_format),
        kv_lens,
        kv_lens.new_empty(kv_lens.shape[0], 1) if block_table is None else None,
    )


def _own_blocks(starts: Tensor) -> Tensor:
    return torch.arange(starts.shape[0], device=starts.device)[:, None]
