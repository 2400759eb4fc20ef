"""Rotating a step's new tokens, and storing them in the caches. No index is read on the host."""

from functools import partial

import torch
from torch import Tensor

from opreg.core.errors import InvalidInputError
from opreg.core.validation import need_range
from opreg.engines.flash_attn.options import bad_shape, need_indices
from opreg.runtime.operators import kv_cache_write, rope


def check_before_writing(
    q: Tensor, k: Tensor, v: Tensor, k_cache: Tensor, lengths: int | Tensor, table: Tensor, slopes: Tensor | None
) -> None:
    """What the attention would otherwise refuse only after the caches have changed."""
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
    if isinstance(lengths, Tensor):
        need_indices("cache_seqlens", lengths, q)
        if lengths.shape != (batch,):
            raise bad_shape("cache_seqlens", lengths, f"{batch}")
    need_indices("block_table or cache_batch_idx", table, q)
    if table.ndim != 2 or table.shape[0] != batch or not table.shape[1]:
        raise InvalidInputError(f"block_table or cache_batch_idx must have one row for each of the {batch} sequences")
    if slopes is None:
        return
    if slopes.dtype != torch.float32 or slopes.device != q.device or slopes.shape not in ((heads,), (batch, heads)):
        raise InvalidInputError(f"alibi_slopes must be float32 [{heads}] or [{batch}, {heads}], on {q.device}")


def rotate(
    q: Tensor,
    k: Tensor,
    positions: Tensor,
    starts: Tensor,
    advances: bool,
    cos: Tensor | None,
    sin: Tensor | None,
    interleaved: bool,
) -> tuple[Tensor, Tensor]:
    """`positions` are those of `k`. The queries stand at `starts`, [batch, 1], or, if they advance, from there on."""
    turn = partial(rotate_at, ("cache_seqlens", "rotary_cos", "rotary_sin"), cos, sin, interleaved)
    tokens = q.shape[1]
    if tokens == k.shape[1] and (advances or tokens == 1):
        q, rotated = turn(positions, q, k)
        assert rotated is not None
        return q, rotated
    q_positions = starts + torch.arange(tokens, device=q.device) * advances
    return turn(q_positions, q, None)[0], turn(positions, k, None)[0]


def rotate_at(
    names: tuple[str, str, str],
    cos: Tensor | None,
    sin: Tensor | None,
    interleaved: bool,
    at: Tensor,
    first: Tensor,
    second: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    """`names` are the caller's for the first position, `cos` and `sin`."""
    if cos is None or sin is None or cos.ndim != 2 or sin.shape != cos.shape:
        raise InvalidInputError(f"{names[1]} and {names[2]} must both be of shape [positions, rotary_dim / 2]")
    if not at.numel():
        return first, second
    # `rope` wants cosines and sines in one table, so it gets one of just these rows, and -1 for a missing row.
    rows = at.clamp(0, cos.shape[0] - 1)
    table = torch.cat([cos[rows], sin[rows]], dim=-1).flatten(0, -2).detach()
    index = torch.arange(at.numel(), device=at.device).view(at.shape).masked_fill(rows != at, -1)
    try:
        return rope(index, first, second, first.shape[-1], table, not interleaved)
    except InvalidInputError:
        need_range(f"{names[0]} plus a token's index", at, 0, len(cos) - 1, f"{names[1]} has {len(cos)} rows")
        raise


def append(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, positions: Tensor, table: Tensor) -> None:
    """A token for which its sequence has no room gets a slot beyond the cache, so it never lands in a neighbour's."""
    blocks, block_size = k_cache.shape[:2]
    room = table.shape[1] * block_size
    inside = positions.long().clamp(0, room - 1)
    if table.shape[1] == 1:
        slots = inside.add(table, alpha=block_size)
    else:
        slots = (inside % block_size).add(table.gather(1, inside // block_size), alpha=block_size)
    slots.masked_fill_(inside != positions, blocks * block_size)
    if slots.is_cpu:  # a negative slot would be skipped, and the attention would refuse its block after the write
        slots.masked_fill_(slots < 0, blocks * block_size)
    try:
        kv_cache_write(k.flatten(0, 1), v.flatten(0, 1), k_cache, v_cache, slots.flatten())
    except InvalidInputError:
        need_range("cache_seqlens plus a token's index", positions, 0, room - 1, f"a sequence has room for {room} keys")
        used = table.gather(1, inside // block_size)
        need_range("block_table or cache_batch_idx", used, 0, blocks - 1, f"k_cache has {blocks} rows or blocks")
        raise
