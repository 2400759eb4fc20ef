"""`rope` and `mrope`."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from opreg_triton import preamble
from opreg_triton.launch import Target
from opreg_triton.preamble import Part, Rotation
from opreg_triton.views import Heads


def rope(
    target: Target,
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool = True,
    *,
    inplace: bool = False,
) -> tuple[Tensor, Tensor | None]:
    return _rotate(target, Rotation(positions, cos_sin_cache, is_neox, None, False), query, key, head_size, inplace)


def mrope(
    target: Target,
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
    rotation = Rotation(positions, cos_sin_cache, is_neox, sections, interleaved)
    return _rotate(target, rotation, query, key, head_size, inplace)


def _rotate(
    target: Target, rotation: Rotation, query: Tensor, key: Tensor | None, head_size: int, inplace: bool
) -> tuple[Tensor, Tensor | None]:
    def part(rows: Tensor) -> Part:
        result = rows if inplace else torch.empty_like(rows, memory_format=torch.contiguous_format)
        dims = len(rotation.tokens)
        return Part.of(rows, dims, head_size, Heads.of_tokens(result, dims, head_size))

    parts = {"query": part(query)} | ({} if key is None else {"key": part(key)})
    preamble.launch(target, math.prod(rotation.tokens), head_size, parts, **rotation.arguments(), INPLACE=inplace)
    return parts["query"].destination.data, None if key is None else parts["key"].destination.data
