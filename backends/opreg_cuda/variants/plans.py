"""What a step's first layer works out on the device, kept in the `PagedBatch` for the others, which check it there."""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opreg import PagedBatch
from opreg_cuda import streams
from opreg_native.attention import NeedsBatch, WithMasks


class Room(NamedTuple):
    """The bytes of a plan. Its kernel checks the sum."""

    fixed: int
    for_each_sequence: int

    def allocate(self, like: Tensor, sequences: int) -> Tensor:
        return like.new_empty(self.fixed + self.for_each_sequence * sequences, dtype=torch.uint8)


class Plans(NamedTuple):
    prefixes: Tensor | None  # see csrc/attention/prefix/plan.cuh
    jobs: Tensor | None  # see csrc/attention/persistent/record.cuh
    made_for: tuple[Any, ...]  # the call's sizes, and the CUDA graph that owns the memory and remakes the plans
    first_cache: int  # its address. When that layer comes again, so has a new step


def once_a_step(
    kernel: Callable[..., Any], build: object, *, prefixes: Room | None = None, jobs: Room | None = None
) -> WithMasks:
    """Gives its plans to `kernel`, which takes an `AttentionKernel`'s arguments from the masks on.

    Layers share plans if they have the same heads and mask, and the same `repr` of `build`. Only speed depends on
    guessing right where a step begins.
    """
    build = repr(build)

    def run(masks: tuple[Any, ...], batch: PagedBatch, query: Tensor, key: Tensor, *rest: Any) -> None:
        *_, heads_first, _, _, causal, window, _, _, _, _ = rest
        tokens, heads, _ = query.shape
        sequences, width = batch.block_table.shape
        stream, capture = streams.current(key)
        name = "cuda", build, heads, key.shape[1:], heads_first, causal, window, stream, threading.get_ident()
        made_for = tokens, sequences, width, None if masks[1] is None else masks[1].shape[1], capture
        kept = batch.unchecked_plans
        plans, address = kept.get(name), key.data_ptr()
        if not plans or plans.made_for != made_for:
            prefix_plan, job_record = (room and room.allocate(key, sequences) for room in (prefixes, jobs))
            plans = Plans(prefix_plan, job_record, made_for, address)
        is_due = plans.first_cache == address
        kernel(*masks, False, plans.prefixes, plans.jobs, is_due)(query, key, *rest)
        if is_due and not streams.is_inductors(stream):
            kept[name] = plans

    return lambda *masks: NeedsBatch(run, masks)
