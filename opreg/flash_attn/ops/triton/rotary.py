"""The function behind `flash_attn`'s rotary layers, which some model files call themselves."""

from torch import Tensor

from opreg.engines.flash_attn.rotation import rotated

__all__ = ["apply_rotary"]


def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    """`layers.rotary.apply_rotary_emb` with its arguments in another order. `conjugate` turns the other way."""
    result = rotated(x, cos, sin, interleaved, seqlen_offsets, cu_seqlens, conjugate)
    return x.copy_(result) if inplace else result
