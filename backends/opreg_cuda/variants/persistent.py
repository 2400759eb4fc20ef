"""What the variants on csrc/attention/persistent share: `hopper` and `latent`."""

from collections.abc import Callable, Mapping
from typing import Any

from opreg import Call
from opreg.kit import Extent, gpu_of
from opreg_cuda import nvcc
from opreg_cuda.variants import jobs, limits, prefixes
from opreg_cuda.variants.plans import Room, once_a_step
from opreg_native.attention import WithMasks

PARTIALS_PER_SM = 4
STRIP_KEYS = 512  # at most. Changing it changes the bits of batch-invariant calls
ACCUMULATING_THREADS = 256
RECORD_BYTES_PER_SM, RECORD_BYTES_PER_SEQUENCE = 4672, 24


def declines(call: Call, extent: Extent) -> str | None:
    if nvcc.architecture(call.device) != "90a":
        return "needs Hopper"
    if extent.sequences * extent.kv_heads * (extent.keys // 64 + 1) > 2**30:
        return "counts a batch's work in 32 bits, and the batch has room for too many keys"
    return None


def loading(call: Call, extent: Extent, rows: int) -> dict[str, bool]:
    """How tiles of `rows` get their keys. That does not change the bits.

    Where one tile takes all of a sequence, memory is the limit, and cp.async is faster than the TMA.
    """
    reads_once = bool(extent.longest_query * extent.group <= rows)
    has_keys = call.tensors[limits.stored(extent)[0]].numel() > 0
    is_plain = extent.stored.itemsize == 2 and limits.has_whole_chunks(extent)
    return {"reads_once": reads_once, "uses_tma": bool(has_keys and is_plain and not reads_once)}


def strips(call: Call, step_keys: int) -> dict[str, int]:
    """See csrc/attention/strips.cuh."""
    return {"strip_steps": STRIP_KEYS // step_keys if call.batch_invariant else 0}


def load(call: Call, source: str, macros: Mapping[str, Any], *, rows: int) -> WithMasks:
    stack_bytes = _stack_bytes(call, macros, rows) if macros["strip_steps"] else 0
    return jobs.load(call, source, macros, rows=rows, partials_per_sm=PARTIALS_PER_SM, more_bytes=stack_bytes)


def with_plans(
    kernel: WithMasks, call: Call, macros: Mapping[str, Any], for_runs: Callable[[Call], prefixes.RunKernel]
) -> WithMasks:
    """Where the call has a `PagedBatch` to keep them in."""
    record = Room(gpu_of(call.device).processors * RECORD_BYTES_PER_SM, RECORD_BYTES_PER_SEQUENCE)
    if prefixes.may_pay(call):
        return prefixes.before(kernel, call, for_runs(call), macros, record)
    return once_a_step(kernel, macros, jobs=record) if macros["paged"] else kernel


def _stack_bytes(call: Call, macros: Mapping[str, Any], rows: int) -> int:
    """Of strip_stack.cuh: a tile for each block, and for each doubling of the strips that a sequence has room for."""
    levels, keys = 0, Extent.of(call).keys
    while macros["strip_steps"] * macros["keys"] << levels < keys:
        levels += 1
    channels = -(-int(macros["value_size"]) // 64) * 64
    return levels * gpu_of(call.device).processors * 4 * (rows * channels + 4 * ACCUMULATING_THREADS)
