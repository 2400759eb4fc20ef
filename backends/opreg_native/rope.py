"""`rope` and `mrope` as calls of the preamble kernel. Options that they leave unread were compiled into it."""

from collections.abc import Sequence
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

_new = partial(torch.empty_like, memory_format=torch.contiguous_format)


class RopeKernel(Protocol):
    def __call__(
        self,
        positions: Tensor,
        query: Tensor,
        key: Tensor | None,
        cos_sin_cache: Tensor,
        query_out: Tensor | None,  # None in place
        key_out: Tensor | None,
        threads: int = 1,  # of the CPU
        /,
    ) -> None: ...


def rope(
    kernel: RopeKernel,
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool = True,
    *,
    inplace: bool = False,
) -> tuple[Tensor, Tensor | None]:
    if inplace:
        kernel(positions, query, key, cos_sin_cache, None, None)
        return query, key
    query_out = _new(query)
    key_out = None if key is None else _new(key)
    kernel(positions, query, key, cos_sin_cache, query_out, key_out)
    return query_out, key_out


def mrope(
    kernel: RopeKernel,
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
    return rope(kernel, positions, query, key, head_size, cos_sin_cache, inplace=inplace)
