"""The variant `decode`: a batch of short queries in one launch, on any supported GPU."""

from typing import Any

import torch
from torch import Tensor

from opreg import Call
from opreg.kit import Extent, gpu_of
from opreg_cuda import nvcc
from opreg_cuda.variants import general, hopper, limits, prefixes
from opreg_cuda.variants.limits import CHUNK
from opreg_native import attention as native

SOURCE = "attention/decode/decode.cu"
# On Hopper, it takes more rows than fill one tile only in a call that is over before `hopper` has planned it.
TINY_ROWS, TINY_PRODUCTS = 512, 3 * 2**24  # of the whole call; those rows times the keys and the head size
SHORT_WINDOW = 128  # one step of `hopper`, and gpt-oss's window
HEAD_SIZES = (64, 96, 128, 256)
MASKS = ("key_range", "tree_mask", "alibi_slopes", "batch_invariant")


def declines(call: Call) -> str | None:
    """Every variant is right for any lengths, so a wrong guess at the longest query only costs time."""
    if option := next((name for name in MASKS if call.arguments.get(name)), None):
        return f"has no option {option}"
    extent = Extent.of(call)
    rows = 16 if extent.kv_format else _rows(call, extent)  # to read codes twice is quicker than to widen them
    if extent.longest_query * extent.group > rows and not (_is_hopper(call) and _is_tiny(extent)):
        return f"takes up to {rows} rows (query tokens times query heads) for each KV head"
    if _is_hopper(call) and _has_one_step_each(call, extent):
        return f"is slower than `hopper` on a mid-sized batch under a window of up to {SHORT_WINDOW}"
    if extent.head_size not in HEAD_SIZES:
        return f"has kernels for head sizes {', '.join(map(str, HEAD_SIZES))}, not {extent.head_size}"
    if any(
        stride >= 2**31
        for name in limits.stored(extent)
        for stride in _strides_in_32_bits(call.tensors[name].strides, extent)
    ):
        return "needs the keys of a block or sequence to be under 2**31 elements apart"
    if extent.tokens * (extent.keys // CHUNK + 16) > 2**29:
        return "counts a batch's work in 32 bits, and the batch has room for too many keys"
    return limits.declines(call, extent)


def defines(call: Call) -> dict[str, object]:
    extent = Extent.of(call)
    return native.defines(call) | {
        **_tiling(call, extent),
        "role": prefixes.role_of(call),
        "small_blocks": not limits.has_whole_chunks(extent),
        "precise": limits.may_have_large_scores(call, fuses_scale=False),
    }


def prepare(call: Call) -> native.WithMasks:
    kernel: Any = nvcc.load(native.AttentionKernel, SOURCE, nvcc.architecture(call.device), defines(call))
    # For each of two blocks on an SM: two partial results of up to 16 rows, in float32.
    workspace_bytes = gpu_of(call.device).processors * 2 * 2 * 16 * (int(Extent.of(call).value_size) + 8) * 4

    def with_masks(*masks: Tensor | bool | None) -> Any:  # and any later arguments
        def run(query: Tensor, *rest: Any) -> None:
            kernel(query, *rest, 1, query.new_empty(workspace_bytes, dtype=torch.uint8), *masks)

        return run

    if prefixes.may_pay(call):
        return prefixes.before(with_masks, call, _for_runs(call), SOURCE)
    alone = with_masks()
    return lambda *masks: alone


def _for_runs(call: Call) -> prefixes.RunKernel:
    return general.for_runs(call) if hopper.declines(call) else hopper.for_runs(call)


def _strides_in_32_bits(strides: tuple[int, ...], extent: Extent) -> tuple[int, ...]:
    return strides if extent.kv_format else strides[-3:]


def _tiling(call: Call, extent: Extent) -> dict[str, int]:
    """With more warps, or more chunks in flight, registers would spill. Packed chunks are small, so two may fit."""
    rows = _rows(call, extent)
    elements = rows * int(extent.head_size)
    warps = 8 if elements <= 512 else 6 if elements <= 1024 else 4
    has_two = extent.kv_format and extent.head_size <= 128 and limits.has_whole_chunks(extent)
    return {"rows": rows, "warps": warps, "depth": 2 if has_two else 1}


def _rows(call: Call, extent: Extent) -> int:
    """Of a tile. The registers allow 16 only up to a head size of 128. On floats, `hopper` is faster on so many."""
    may_have_16 = extent.head_size <= 128 and (extent.kv_format or not _is_hopper(call))
    return 16 if may_have_16 and extent.longest_query * extent.group > 8 else 8


def _is_hopper(call: Call) -> bool:
    return gpu_of(call.device).sm == 90


def _has_one_step_each(call: Call, extent: Extent) -> bool:
    """A smaller batch is planned ahead, and in a larger one `hopper`'s jobs are too many."""
    if call.window is None or call.window > SHORT_WINDOW or extent.block_size is None:
        return False
    return extent.stored.itemsize == 2 and extent.head_size <= 128 and 32 <= extent.sequences <= 1024 // extent.kv_heads


def _is_tiny(extent: Extent) -> bool:
    rows = extent.tokens * extent.kv_heads * extent.group
    return rows <= TINY_ROWS and rows * extent.longest_seen * extent.head_size <= TINY_PRODUCTS
