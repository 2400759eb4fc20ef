"""Reading shared prefixes once: a kernel before a variant's own. csrc/attention/prefix/plan.cuh explains it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opreg import Call
from opreg.kit import Extent, gpu_of
from opreg_cuda import nvcc
from opreg_cuda.variants import jobs
from opreg_cuda.variants.plans import Room, once_a_step
from opreg_native import attention as native
from opreg_native.attention import WithMasks

MOST_QUERIES = 16  # of a sequence that shares, as in prefixes.h
# The first kernel costs a call about 3 us even if nothing is shared, so a call that cannot gain that much goes without.
FEWEST_SEQUENCES = 4
FEWEST_KEYS = 256  # that a sequence sees
LEAST_BYTES_PER_SM = 2**20  # of keys and values that the hints allow for
NARROW_ROWS = 8  # with more for each KV head, the usual kernels take longer, and sharing pays at a third of those bytes
SLOTS_PER_ROW = 4  # so, with three shared levels, every row may share
MOST_SLOT_BYTES = 2**28
PLAN_ROOM = Room(8192, 1024)


class RunKernel(NamedTuple):
    """A variant's build that attends to runs of keys."""

    source: str
    macros: dict[str, Any]
    rows: int  # of a tile
    blocks_per_sm: int = 1


def before(
    usual: Callable[..., Any], call: Call, for_runs: RunKernel, build: object, record: Room | None = None
) -> WithMasks:
    """The kernel for runs and then `usual`, a partner's `build` that takes the arguments from the masks on."""
    source, _, rows, blocks_per_sm = for_runs
    macros = defines(for_runs)
    kernel: Any = nvcc.load(native.AttentionKernel, source, nvcc.architecture(call.device), macros)
    slot_bytes = 4 * (macros["value_size"] + 2)
    block_bytes = gpu_of(call.device).processors * blocks_per_sm * rows * slot_bytes
    # Beside prompts, the hints do not tell how many tokens the short sequences have.
    tokens_each = MOST_QUERIES if Extent.of(call).longest_query <= MOST_QUERIES else 4

    def with_plans(*masks_and_plans: Any) -> Any:
        def run(query: Tensor, key: Tensor, value: Tensor, out: Tensor, lse: Any, bounds: Any, *rest: Any) -> None:
            tokens, heads, _ = query.shape
            sequences = tokens if bounds is None else bounds.shape[0] - 1
            row_bytes = SLOTS_PER_ROW * min(tokens, tokens_each * sequences) * heads * slot_bytes
            slots = query.new_empty(block_bytes + min(row_bytes, MOST_SLOT_BYTES), dtype=torch.uint8)
            kernel(query, key, value, out, lse, bounds, *rest, 1, slots, *masks_and_plans, slots)
            usual(*masks_and_plans, slots)(query, key, value, out, lse, bounds, *rest)

        return run

    return once_a_step(with_plans, (build, for_runs), prefixes=PLAN_ROOM, jobs=record)


def role_of(call: Call) -> int:
    """Of the variant's own kernel."""
    return jobs.PARTNER if may_pay(call) else jobs.ALONE


def defines(kernel: RunKernel) -> dict[str, Any]:
    """Without a cap it takes scores of any size, as `decode` does."""
    return kernel.macros | {"role": jobs.OF_RUNS, "precise": kernel.macros["precise"] or not kernel.macros["capped"]}


def may_pay(call: Call) -> bool:
    """With `key_range`, a run would need a mask. With `batch_invariant`, the neighbours must not change the bits."""
    extent = Extent.of(call)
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
