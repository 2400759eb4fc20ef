"""Reading shared prefixes once: a kernel before a variant's own. csrc/attention/prefix/plan.cuh explains it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opreg import Call, PagedBatch
from opreg.kit import Extent, gpu_of
from opreg_cuda import nvcc, streams
from opreg_native import attention as native
from opreg_native.masked_attention import WithMasks

MOST_QUERIES = 16  # of a sequence that shares, as in prefixes.h
# The first kernel costs a call about 3 us even if nothing is shared, so a call that cannot gain that much goes without.
FEWEST_SEQUENCES = 4
FEWEST_KEYS = 256  # that a sequence sees
LEAST_BYTES_PER_SM = 2**20  # of keys and values that the hints allow for
NARROW_ROWS = 8  # with more for each KV head, the usual kernels take longer, and sharing pays at a third of those bytes
SLOTS_PER_ROW = 4  # so, with three shared levels, every row may share
MOST_SLOT_BYTES = 2**28
PLAN_BYTES, PLAN_BYTES_PER_SEQUENCE = 8192, 1024  # the kernel checks the sum


class RunKernel(NamedTuple):
    """A variant's build that attends to runs of keys."""

    source: str
    macros: dict[str, Any]
    rows: int  # of a tile
    blocks_per_sm: int = 1


class KeptPlan(NamedTuple):
    memory: Tensor
    capture: int  # the CUDA graph that owns the memory and remakes the plan, or 0
    first_cache: int  # its address. When that layer comes again, so has a new step


def before(usual: Callable[..., Any], call: Call, describe: Callable[[Call], RunKernel]) -> WithMasks | None:
    """The kernel for runs and then `usual`, which takes the arguments from the masks on. None if that cannot pay."""
    extent = Extent.of(call)
    if not _may_pay(call, extent):
        return None
    source, macros, rows, blocks_per_sm = describe(call)
    macros = macros | {"runs": True}
    kernel: Any = nvcc.load(native.AttentionKernel, source, nvcc.architecture(call.device), macros)
    slot_bytes = 4 * (macros["value_size"] + 2)
    block_bytes = gpu_of(call.device).processors * blocks_per_sm * rows * slot_bytes
    # Beside prompts, the hints do not tell how many tokens the short sequences have.
    tokens_each = MOST_QUERIES if extent.longest_query <= MOST_QUERIES else 4
    build = "cuda", source, rows, macros.get("keys"), macros.get("uses_tma"), blocks_per_sm

    def run(masks: tuple[Any, ...], batch: PagedBatch, query: Tensor, key: Tensor, *rest: Any) -> None:
        tokens, heads, _ = query.shape
        sequences, width = batch.block_table.shape
        row_bytes = SLOTS_PER_ROW * min(tokens, tokens_each * sequences) * heads * slot_bytes
        slots = query.new_empty(block_bytes + min(row_bytes, MOST_SLOT_BYTES), dtype=torch.uint8)
        tree_width = None if masks[1] is None else masks[1].shape[1]
        sizes = tokens, heads, sequences, width, key.shape[1:], slots.shape[0], tree_width
        plan, is_new = _plan_for(batch, (*build, *sizes, rest[7], *rest[10:12]), key)  # the layout, causal and window
        kernel(query, key, *rest, 1, slots, *masks, plan, slots, is_new)
        usual(*masks, plan, slots)(query, key, *rest)

    return lambda *masks: native.NeedsBatch(run, masks)


def _may_pay(call: Call, extent: Extent) -> bool:
    """With `key_range`, a run would need a mask. With `batch_invariant`, the neighbours must not change the bits."""
    if extent.block_size is None or call.key_range or call.batch_invariant:
        return False
    if extent.sequences < FEWEST_SEQUENCES or extent.longest_seen < FEWEST_KEYS:
        return False
    queries = extent.longest_query
    if queries > MOST_QUERIES and extent.tokens - 2 * MOST_QUERIES > (extent.sequences - 2) * queries:
        return False  # all sequences but one are prompts
    key_bytes = extent.kv_heads * (extent.head_size + extent.value_size) * 2
    weight = 3 if queries * extent.group > NARROW_ROWS else 1
    least_bytes = LEAST_BYTES_PER_SM * gpu_of(call.device).processors
    return bool(weight * extent.sequences * extent.longest_seen * key_bytes >= least_bytes)


def _plan_for(batch: PagedBatch, name: tuple[Any, ...], key_cache: Tensor) -> tuple[Tensor, bool]:
    """The memory of the step's plan, and whether it is yet to be written. Only speed depends on guessing that right."""
    stream, capture = streams.current(key_cache)
    plans, address = batch.unchecked_plans, key_cache.data_ptr()
    kept: KeptPlan | None = plans.get(name := (*name, stream))
    if kept and kept.capture == capture:
        return kept.memory, kept.first_cache == address
    memory = key_cache.new_empty(PLAN_BYTES + PLAN_BYTES_PER_SEQUENCE * len(batch.kv_lens), dtype=torch.uint8)
    if not streams.is_inductors(stream):
        plans[name] = KeptPlan(memory, capture, address)
    return memory, True
