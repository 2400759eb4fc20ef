"""`opreg.rope` on FlashAttention's separate tables of cosines and sines, from each sequence's offset on."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from opreg.core.errors import InvalidInputError
from opreg.core.validation import need_range
from opreg.engines.flash_attn.options import bad_shape, need_indices
from opreg.runtime.operators import rope


def need_angles(names: tuple[str, str], cos: Tensor | None, sin: Tensor | None) -> None:
    if cos is None or sin is None or cos.ndim != 2 or sin.shape != cos.shape:
        raise InvalidInputError(f"{names[0]} and {names[1]} must both be of shape [positions, rotary_dim / 2]")


def rotated(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool,
    offsets: int | Tensor,
    cu_seqlens: Tensor | None = None,
    conjugate: bool = False,
) -> Tensor:
    """A new tensor, with a gradient. The arguments are those of `apply_rotary_emb`."""
    if x.ndim != (4 if cu_seqlens is None else 3):
        raise bad_shape("x", x, f"{'batch, seqlen' if cu_seqlens is None else 'total'}, nheads, headdim")
    need_angles(("cos", "sin"), cos, sin)
    batch, tokens = x.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1, x.shape[-3]
    if isinstance(offsets, Tensor):
        need_indices("seqlen_offsets", offsets, x, batch)
    if not x.numel():
        return x.clone()

    # `rope` wants cosines and sines in one table, so it gets one of just the rows in use, and -1 for a missing row.
    def turn(index: Tensor, rows: slice | Tensor) -> Tensor:
        table = torch.cat([cos[rows], -sin[rows] if conjugate else sin[rows]], dim=-1).flatten(0, -2).detach()
        return rope(index, x, None, x.shape[-1], table, not interleaved)[0]

    token, why = torch.arange(tokens, device=x.device), "seqlen_offsets plus a token's index"
    if cu_seqlens is not None:
        # The rows before the first sequence and after the last count as two more, which stand at position 0.
        sequence = torch.searchsorted(cu_seqlens.contiguous(), token, right=True)
        is_inside = (sequence > 0) & (sequence <= batch)
        positions = (token + pad(offsets - cu_seqlens[:-1], (1, 1))[sequence]) * is_inside
    elif isinstance(offsets, Tensor):
        positions = offsets[:, None] + token
    elif 0 <= offsets <= cos.shape[0] - tokens:
        return turn(token.expand(batch, tokens), slice(offsets, offsets + tokens))
    else:
        raise InvalidInputError(f"{why} runs from {offsets} to {offsets + tokens - 1}, but cos has {len(cos)} rows")
    rows = positions.clamp(0, cos.shape[0] - 1)
    index = torch.arange(rows.numel(), device=x.device).view(rows.shape).masked_fill(rows != positions, -1)
    try:
        result = turn(index, rows)
    except InvalidInputError:
        need_range(why, positions, 0, len(cos) - 1, f"cos has {len(cos)} rows")
        raise
    return result if cu_seqlens is None else result.where(is_inside[:, None, None], x)
