"""Calls of `paged_attention` whose sequences share prefixes, as they do behind a prefix cache."""

import random
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opreg.core.inputs import Inputs
from opreg.core.spec import Arguments
from opreg.ops.attention.batch import PagedBatch
from opreg.ops.attention.cases.caches import NO_BLOCK, random_caches


class Branch(NamedTuple):
    """A sequence. It has the blocks that hold the first `shared` keys of the earlier sequence `parent`.

    Of those, it copies a block that the two fill differently, unless it ends there.
    """

    keys: int
    queries: int = 1
    parent: int = 0
    shared: int = 0


def fan(*levels: tuple[int, int], queries: int = 1) -> list[Branch]:
    """Each level is (branches, keys). The leaves' lengths differ a little."""
    branches: list[Branch] = []

    def grow(depth: int, keys: int, parent: int, shared: int) -> None:
        count, length = levels[depth]
        first = len(branches)
        for number in range(count):
            origin = (first, keys) if number else (parent, shared)
            if depth + 1 < len(levels):
                grow(depth + 1, keys + length, *origin)
            else:
                branches.append(Branch(keys + length + queries + len(branches) % 23, queries, *origin))

    grow(0, 0, 0, 0)
    return branches


def call(
    inputs: Inputs,
    branches: Sequence[Branch],
    heads: tuple[int, int] = (4, 2),
    sizes: tuple[int, int] = (128, 128),
    *,
    block_size: int = 16,
    padding: int = 0,
    cache_dtype: torch.dtype | None = None,
    index: torch.dtype = torch.int32,
    sinks: bool = False,
    **options: Any,
) -> Arguments:
    """The sequences and the blocks are shuffled. Whatever no query sees is NaN."""
    shuffler, rows, used = random.Random(len(branches)), list[Tensor](), 0
    for keys, _, parent, shared in branches:
        width = -(-keys // block_size)
        kept = rows[parent][: width if shared >= keys else shared // block_size] if shared else _numbers(0, 0)
        rows.append(torch.cat([kept, _numbers(used, used := used + width - len(kept))]))
    places = torch.tensor(shuffler.sample(range(used + 1), used + 1), device="cpu")
    order = shuffler.sample(range(len(branches)), len(branches))
    table = torch.full((len(rows), max(map(len, rows)) + 1), NO_BLOCK, device="cpu")
    is_seen = torch.zeros((used + 1) * block_size, dtype=torch.bool, device="cpu")
    for row, number in zip(table, order, strict=True):
        keys, queries, _, _ = branches[number]
        row[: len(rows[number])] = places[rows[number]]
        seen = _numbers(max(0, keys - queries - (options.get("window") or keys) + 1) if queries else keys, keys)
        is_seen[row[seen // block_size] * block_size + seen % block_size] = True
    is_seen = inputs.tensor(is_seen.view(-1, block_size), torch.bool)

    kv_lens, q_lens = ([branches[number][field] for number in order] for field in (0, 1))
    bounds = inputs.indices([0, *accumulate(q_lens)], index) if padding or set(q_lens) != {1} else None
    hints = {"max_q_len": max(q_lens), "max_kv_len": max(kv_lens)}
    return {
        "query": inputs.normal(sum(q_lens) + padding, heads[0], sizes[0], std=2),
        **random_caches(inputs, is_seen, heads[1], sizes, cache_dtype, options),
        "batch": PagedBatch(inputs.indices(table, index), inputs.indices(kv_lens, index), bounds, **hints),
        "sinks": inputs.normal(heads[0], std=2, dtype=torch.float32) if sinks else None,
        "return_lse": True,
        **options,
    }


def _numbers(start: int, stop: int) -> Tensor:
    return torch.arange(start, stop, device="cpu")
