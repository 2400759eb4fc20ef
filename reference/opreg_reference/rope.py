"""Rotary position embedding: float32 products and sums, no fused multiply-add, one rounding."""

from collections.abc import Sequence

import torch
from torch import Tensor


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
    """Apply rotary position embedding (RoPE): rotate pairs of each head's elements by its token's angles.

    Args:
        positions: Integers `[T]` or `[B, S]`, each a row of `cos_sin_cache`.
        query: The dimensions of `positions`, then `[H * head_size]` or `[H, head_size]`.
        key: Like `query`, with its own number of heads; or None.
        head_size: The elements of a head. Those from `rotary_dim` on pass through.
        cos_sin_cache: `[max_position, rotary_dim]`, cosines then sines, in float32 or the query's dtype.
            `opreg.RotaryEmbedding` builds it.
        is_neox: Element `i` pairs with `i + rotary_dim / 2`. Otherwise (GPT-J), `2i` pairs with `2i + 1`.
        inplace: Write the results into `query` and `key`.

    Returns:
        The rotated query and key. Both have gradients.

    Examples:
        >>> import torch, opreg
        >>> table = torch.tensor([[1.0, 0.0], [0.0, 1.0]])  # position 1 turns a quarter of a circle
        >>> query, _ = opreg.rope(torch.tensor([0, 1]), torch.tensor([[3.0, 4.0], [3.0, 4.0]]), None, 2, table)
        >>> query.tolist()
        [[3.0, 4.0], [-4.0, 3.0]]
    """
    cos, sin = angles(positions, cos_sin_cache)
    return _rotate_both(query, key, head_size, cos, sin, is_neox, inplace)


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
    """Apply multimodal RoPE, as in Qwen2-VL: each frequency takes its position from time, height or width.

    Args:
        positions: Integers `[3, T]` or `[3, B, S]`; or `[T]` for text alone.
        query: The tokens' dimensions, then `[H * head_size]` or `[H, head_size]`.
        key: Like `query`, with its own number of heads; or None.
        head_size: The elements of a head. Those from `rotary_dim` on pass through.
        cos_sin_cache: `[max_position, rotary_dim]`, as for `rope`.
        is_neox: How elements pair up, as for `rope`.
        sections: How many frequencies each of the three axes has. They sum to `rotary_dim / 2`.
        interleaved: The axes take turns, as in Qwen3-VL: frequency `i` takes axis `i % 3` if
            `i < 3 * sections[i % 3]`, and time otherwise. Without it, the axes take three runs.
        inplace: Write the results into `query` and `key`.

    Returns:
        The rotated query and key. Both have gradients.

    Examples:
        >>> import torch, opreg
        >>> table = torch.tensor([[1.0, 1, 1, 0, 0, 0], [0, 0, 0, 1, 1, 1]])
        >>> positions = torch.tensor([[0], [1], [0]])  # only the height is 1, so only the second pair turns
        >>> opreg.mrope(positions, torch.ones(1, 6), None, 6, table, sections=(1, 1, 1))[0].tolist()
        [[1.0, -1.0, 1.0, 1.0, 1.0, 1.0]]
    """
    cos, sin = angles(positions, cos_sin_cache, sections, interleaved)
    return _rotate_both(query, key, head_size, cos, sin, is_neox, inplace)


def axis_of(frequency: int, sections: Sequence[int], interleaved: bool) -> int:
    if interleaved:
        axis = frequency % 3
        return axis if frequency < 3 * sections[axis] else 0
    return (frequency >= sections[0]) + (frequency >= sections[0] + sections[1])


def angles(
    positions: Tensor, table: Tensor, sections: Sequence[int] | None = None, interleaved: bool = False
) -> tuple[Tensor, Tensor]:
    """Each token's cosines and sines, [..., rotary_dim / 2]; NaN if it has a position outside the table."""
    known = (positions >= 0) & (positions < len(table))
    cos, sin = table[positions.where(known, 0)].float().chunk(2, dim=-1)
    if sections is not None and positions.dim() > 1:
        axes = [axis_of(i, sections, interleaved) for i in range(sum(sections))]
        cos = torch.stack([cos[axis, ..., i] for i, axis in enumerate(axes)], dim=-1)
        sin = torch.stack([sin[axis, ..., i] for i, axis in enumerate(axes)], dim=-1)
        known = known.all(dim=0)
    return cos.where(known[..., None], torch.nan), sin.where(known[..., None], torch.nan)


def rotate(heads: Tensor, cos: Tensor, sin: Tensor, is_neox: bool) -> Tensor:
    """Rotate float32 `heads`, [..., H, head_size]. Elements from rotary_dim on pass through."""
    half = cos.shape[-1]
    first = slice(0, half) if is_neox else slice(0, 2 * half, 2)
    second = slice(half, 2 * half) if is_neox else slice(1, 2 * half, 2)
    x, y = heads[..., first], heads[..., second]
    cos, sin = cos[..., None, :], sin[..., None, :]
    rotated = heads.clone(memory_format=torch.contiguous_format)
    rotated[..., first] = x * cos - y * sin
    rotated[..., second] = y * cos + x * sin
    return rotated


def _rotate_both(
    query: Tensor, key: Tensor | None, head_size: int, cos: Tensor, sin: Tensor, is_neox: bool, inplace: bool
) -> tuple[Tensor, Tensor | None]:
    def one(x: Tensor) -> Tensor:
        heads = x.unflatten(-1, (-1, head_size)) if x.dim() == cos.dim() else x
        rotated = rotate(heads.float(), cos, sin, is_neox).to(x.dtype).view(x.shape)
        return x.copy_(rotated) if inplace else rotated

    return one(query), None if key is None else one(key)
