"""Checking attention on a sample of its queries, since the float64 reference takes seconds on a large call.

The sample is a few runs of consecutive queries, with all their heads. The reference takes each run as a sequence of
its own, which under a causal mask ends at the run's last query.
"""

import random
from collections.abc import Callable
from itertools import pairwise
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

import opreg_reference
from opreg import PagedBatch, ParityError

RUN = 64  # queries. A tree of draft tokens must fit in one run
DRAWN_SEQUENCES = 2  # besides the first, the last, the longest and the shortest


class Run(NamedTuple):
    sequence: int
    rows: slice  # of the query, with any batch dimension flattened
    keys: int  # that its sequence has, up to the run's end if the mask is causal


def runs(a: SimpleNamespace) -> list[Run]:
    bounds, lengths = _lengths(a)
    dice, sequences = random.Random(0), range(len(lengths))
    chosen = {0, sequences[-1], lengths.index(max(lengths)), lengths.index(min(lengths))}
    chosen.update(dice.choices(sequences, k=DRAWN_SEQUENCES))
    found = []
    for sequence, (begin, end) in enumerate(pairwise(bounds)):
        if sequence in chosen:
            last = max(begin, end - RUN)
            for start in sorted({begin, dice.randint(begin, last), last}):
                stop = min(start + RUN, end)
                found.append(Run(sequence, slice(start, stop), lengths[sequence] - (end - stop if a.causal else 0)))
    return found


def outputs(a: SimpleNamespace, call: Callable[[], Any]) -> list[Tensor]:
    """The sampled rows of the call's result. The others must at least be finite."""
    result = call()
    if not result.isfinite().all():
        raise ParityError("the result is not finite")
    rows = result.reshape(-1, a.query.shape[-2], result.shape[-1])
    return [torch.cat([rows[run.rows] for run in runs(a)])]


def expected(a: SimpleNamespace) -> list[Tensor]:
    return [torch.cat([_reference(a, run) for run in runs(a)])]


def _lengths(a: SimpleNamespace) -> tuple[list[int], list[int]]:
    """Where each sequence's queries begin and end, and how many keys it has."""
    if hasattr(a, "batch"):
        lengths, bounds = a.batch.kv_lens.tolist(), a.batch.cu_seqlens_q
        return list(range(len(lengths) + 1)) if bounds is None else bounds.tolist(), lengths
    sequences = len(a.query) if a.query.dim() == 4 else 1
    queries = a.query.shape[-3] if a.query.dim() > 2 else 1
    return [queries * i for i in range(sequences + 1)], [a.key.shape[-3]] * sequences


def _reference(a: SimpleNamespace, run: Run) -> Any:
    query = a.query.reshape(-1, *a.query.shape[-2:])[run.rows]
    arguments = vars(a) | {"query": query}
    for name in ("key_range", "tree_mask"):
        if (mask := arguments.get(name)) is not None:
            arguments[name] = mask.flatten(0, -2)[run.rows]
    if hasattr(a, "batch"):
        table = a.batch.block_table[run.sequence, None]
        arguments["batch"] = PagedBatch(table, table.new_tensor([run.keys]), table.new_tensor([0, len(query)]))
        return opreg_reference.paged_attention(**arguments)
    for name in ("key", "value"):
        arguments[name] = arguments[name].reshape(-1, *arguments[name].shape[-3:])[run.sequence, : run.keys]
    return opreg_reference.attention(**arguments)
