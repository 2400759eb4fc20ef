"""Rotation. Each product and sum is a torch call of its own, so none is fused and the bits are exact."""

from collections.abc import Sequence

import torch
from torch import Tensor

from opreg_torch.claims import implement


@implement("rope", features=["strided"])
def rope(
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool = True,
    *,
    inplace: bool = False,
) -> tuple[Tensor, Tensor | None]:
    return _rotate_both(angles(positions, cos_sin_cache), query, key, head_size, is_neox, inplace)


@implement("mrope", features=["strided"])
def mrope(
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool = True,
    *,
    sections: Sequence[int],
    interleaved: bool = False,
    inplace: bool = False,
) -> tuple[Tensor, Tensor | None]:
    cos_sin = angles(positions, cos_sin_cache, sections, interleaved)
    return _rotate_both(cos_sin, query, key, head_size, is_neox, inplace)


def angles(
    positions: Tensor, table: Tensor, sections: Sequence[int] | None = None, interleaved: bool = False
) -> Tensor:
    """Each token's cosines and sines, float32 [..., 2, rotary_dim / 2]; NaN for a position off the table."""
    safe = positions.clamp(0, len(table) - 1)
    rows, is_known = table[safe].float().unflatten(-1, (2, -1)), safe == positions
    if sections is not None and positions.dim() > 1:
        frequency = torch.arange(rows.shape[-1], device=table.device)
        if interleaved:
            is_height, is_width = ((frequency % 3 == axis) & (frequency < 3 * sections[axis]) for axis in (1, 2))
        else:
            is_height, is_width = frequency >= sections[0], frequency >= sections[0] + sections[1]
        rows, is_known = rows[2].where(is_width, rows[1].where(is_height, rows[0])), is_known.all(dim=0)
    return torch.where(is_known[..., None, None], rows, torch.nan)


def as_heads(rows: Tensor, token_dims: int, head_size: int) -> Tensor:
    """A view [..., H, head_size]."""
    return rows.unflatten(-1, (-1, head_size)) if rows.dim() == token_dims + 1 else rows


def rotate(heads: Tensor, cos_sin: Tensor, is_neox: bool, out: Tensor) -> None:
    """Write the rotated channels of `heads` to those of `out`, which may be the same tensor."""
    cos, sin = cos_sin[..., :1, :], cos_sin[..., 1:, :]
    half = cos.shape[-1]
    first = slice(0, half) if is_neox else slice(0, 2 * half, 2)
    second = slice(half, 2 * half) if is_neox else slice(1, 2 * half, 2)
    x, y = heads[..., first].float(), heads[..., second].float()
    out[..., first], out[..., second] = (x * cos).sub_(y * sin), (y * cos).add_(x * sin)


def _rotate_both(
    cos_sin: Tensor, query: Tensor, key: Tensor | None, head_size: int, is_neox: bool, inplace: bool
) -> tuple[Tensor, Tensor | None]:
    def one(rows: Tensor) -> Tensor:
        result = rows if inplace else rows.clone(memory_format=torch.contiguous_format)
        heads = as_heads(result, cos_sin.dim() - 2, head_size)
        rotate(heads, cos_sin, is_neox, out=heads)
        return result

    return one(query), None if key is None else one(key)
