"""`rope` and `mrope`. The plan holds their options."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from opreg_triton import claims
from opreg_triton.preamble import Part, Plan
from opreg_triton.views import token_heads

implement = partial(claims.implement, features=["strided"], same_bits=True, prepare=Plan)


@implement("rope")
def rope(
    plan: Plan,
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool = True,
    *,
    inplace: bool = False,
) -> tuple[Tensor, Tensor | None]:
    query_part = _part(plan, query, inplace)
    key_part = None if key is None else _part(plan, key, inplace)
    plan.run(query_part, key_part, positions=positions, table=cos_sin_cache)
    return query_part.destination.data, None if key_part is None else key_part.destination.data


@implement("mrope")
def mrope(
    plan: Plan,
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
    return rope(plan, positions, query, key, head_size, cos_sin_cache, is_neox, inplace=inplace)


def _part(plan: Plan, rows: Tensor, inplace: bool) -> Part:
    source = token_heads(rows, plan.token_dims, plan.head_size)
    if inplace:
        return Part(source, source)
    result = torch.empty_like(rows, memory_format=torch.contiguous_format)
    return Part(source, token_heads(result, plan.token_dims, plan.head_size))
