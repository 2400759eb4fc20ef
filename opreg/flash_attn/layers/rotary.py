"""`flash_attn`'s rotary embedding, on `opreg.rope`."""

import torch
from torch import Tensor

from opreg.engines.flash_attn.append import rotate_at
from opreg.engines.flash_attn.options import bad_shape

__all__ = ["apply_rotary_emb", "apply_rotary_emb_func"]


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """Rotate the first `rotary_dim` elements of each head. `x` has a gradient.

    Args:
        x: `[batch, seqlen, nheads, headdim]` or, with `cu_seqlens`, `[total, nheads, headdim]`.
        cos: `[positions, rotary_dim / 2]`, in float32 or the dtype of `x`.
        sin: As `cos`.
        interleaved: Element `2i` pairs with `2i + 1`. Otherwise, `i` pairs with `i + rotary_dim / 2`.
        inplace: Write the result to `x`.
        seqlen_offsets: An int or `[batch]`: the position of each sequence's first token.
        cu_seqlens: `[batch + 1]`, where each sequence begins and ends. Rows outside them stay as they are.
        max_seqlen: Not needed.
    """
    if x.ndim != (4 if cu_seqlens is None else 3):
        raise bad_shape("x", x, f"{'batch, seqlen' if cu_seqlens is None else 'total'}, nheads, headdim")
    batch = x.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
    offsets = seqlen_offsets
    if not isinstance(offsets, Tensor):
        offsets = torch.full((batch,), offsets, device=x.device)
    elif offsets.shape != (batch,):
        raise bad_shape("seqlen_offsets", offsets, f"{batch}")
    token = torch.arange(x.shape[-3], device=x.device)
    if cu_seqlens is None:
        positions = offsets[:, None] + token
    else:
        # The rows before the first sequence and after the last count as two more, which stand at position 0.
        sequence = torch.searchsorted(cu_seqlens.contiguous(), token, right=True)
        is_inside = (sequence > 0) & (sequence <= batch)
        positions = (token + torch.nn.functional.pad(offsets - cu_seqlens[:-1], (1, 1))[sequence]) * is_inside
    rotated = rotate_at(("seqlen_offsets", "cos", "sin"), cos, sin, interleaved, positions, x, None)[0]
    if cu_seqlens is not None:
        rotated = rotated.where(is_inside[:, None, None], x)
    return x.copy_(rotated) if inplace else rotated


apply_rotary_emb_func = apply_rotary_emb
