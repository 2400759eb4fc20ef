"""What the attention variants share that cut any batch into jobs. csrc/attention/job.cuh lays out their workspace."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from opreg import Call
from opreg.kit import Extent, gpu_of
from opreg_cuda import nvcc
from opreg_cuda.variants import limits
from opreg_native import attention as native

HEADER_BYTES = 256
ALONE, PARTNER, OF_RUNS = range(3)  # a build's role, as in csrc/attention/params.cuh
RECORD_BYTES = 80  # for each sequence and each partial result; the kernel checks the sum


def declines(call: Call, largest_head: int = 256) -> str | None:
    extent = Extent.of(call)
    if call.alibi_slopes:
        return "has no ALiBi"
    multiple = 16 // extent.stored.itemsize
    for size in (extent.head_size, extent.value_size):
        if size > largest_head or size % multiple:
            return f"takes head sizes that are multiples of {multiple} up to {largest_head}, not {size}"
    if extent.sequences * extent.kv_heads > 2**29:
        return "counts jobs in 32 bits, and the batch has too many sequences"
    return limits.declines(call, extent)


def defines(call: Call) -> dict[str, Any]:
    has_tree = bool(call.arguments.get("tree_mask"))
    return native.defines(call) | {
        "key_range": bool(call.key_range or (call.batch_invariant and call.window is not None)),  # see JobMask
        "tree_mask": has_tree,
        "tree_window": has_tree and call.window is not None,
        "precise": limits.may_have_large_scores(call),
        "role": ALONE,
    }


def load(
    call: Call, source: str, macros: Mapping[str, Any], *, rows: int, partials_per_sm: int, more_bytes: int = 0
) -> native.WithMasks:
    """Builds a kernel whose tiles have `rows`, and gives each of its calls a workspace."""
    kernel: Any = nvcc.load(native.AttentionKernel, source, nvcc.architecture(call.device), macros)
    partials = partials_per_sm * gpu_of(call.device).processors
    fixed_bytes = HEADER_BYTES + more_bytes + partials * (RECORD_BYTES + rows * (macros["value_size"] + 2) * 4)

    def with_masks(*masks: Tensor | bool | None) -> Any:  # and any later arguments
        def run(query: Tensor, key: Tensor, value: Tensor, out: Tensor, lse: Any, bounds: Any, *rest: Any) -> None:
            most_sequences = (query if bounds is None else bounds).shape[0]
            workspace = query.new_empty(fixed_bytes + (most_sequences + 1) * RECORD_BYTES, dtype=torch.uint8)
            kernel(query, key, value, out, lse, bounds, *rest, 1, workspace, *masks)

        return run

    return with_masks
