"""Which attention calls the CUDA kernels take, and which of the two kernels takes them."""

import torch

from opreg import Call
from opreg.kit import Extent, declines_strides, gpu_of
from opreg_cuda import nvcc
from opreg_native import attention

HEAD_SIZES = (64, 128, 256)
PIECE = 16  # keys that the kernels look up together
JOB_ROWS = 128
DECODE_TILES = 4  # a sequence with more tiles of 8 rows is a prefill
LONG = 2048  # keys; the prefill kernel does not split them, so a few jobs with more leave the GPU idle


def declines(call: Call) -> str | None:
    extent = Extent.of(call)
    if extent.head_size not in HEAD_SIZES:
        return f"has kernels for head sizes {', '.join(map(str, HEAD_SIZES))}, not {extent.head_size}"
    if (extent.block_size or PIECE) % PIECE:
        return f"needs a block size that is a multiple of {PIECE}, not {extent.block_size}"
    if call.scale is not None and call.scale <= 0:
        return "takes a row's maximum before scaling, so needs a positive scale"
    stored = ("key_cache", "value_cache") if extent.block_size else ("key", "value")
    if any(max(call.tensors[name].strides[-3:]) >= 2**31 for name in stored):
        return "needs the keys of a block or sequence to be under 2**31 elements apart"
    tiles = DECODE_TILES * extent.sequences if _has_prefill(extent) else extent.tokens
    if tiles * (extent.keys // PIECE + 16) > 2**29:
        return "counts a batch's work in 32 bits, and the batch has room for too many keys"
    reason = extent.excess() or declines_strides(call, "query", *stored, "out")
    return reason or (_declines_prefill(call, extent) if _has_prefill(extent) else None)


def prepare(call: Call) -> attention.Plan:
    architecture, extent = nvcc.architecture(call.device), Extent.of(call)
    kernel = nvcc.load("attention.cu", architecture, defines(call), rechecks=False)
    # For each of two blocks on an SM: two partial results of up to 16 rows.
    size = _processors(call) * 2 * 2 * 16 * (extent.head_size + 8) * 4
    most_short = _most_short_queries(extent) if _has_prefill(extent) else None
    return attention.Plan(kernel, lambda query: (query.new_empty(size, dtype=torch.uint8), most_short))


def defines(call: Call) -> dict[str, object]:
    extent = Extent.of(call)
    has_registers_for_16 = extent.head_size <= 128 and not _has_prefill(extent)
    return attention.defines(call) | {
        "ptx_type": "f16" if call.dtype == torch.float16 else "bf16",
        "prefill": _has_prefill(extent),
        "rows": 16 if extent.group > 8 and has_registers_for_16 else 8,
    }


def _declines_prefill(call: Call, extent: Extent) -> str | None:
    if nvcc.architecture(call.device) != "90a":
        return "prefills only on Hopper"
    if extent.stored != call.dtype:
        return "reads a float8 cache only for decode"
    if extent.keys == 0:
        return "has no keys to prefill with"
    jobs = -(-extent.tokens * extent.group // JOB_ROWS) * extent.kv_heads
    if jobs < _processors(call) // 3 and extent.longest_seen > LONG:
        return "does not split a prefill's keys, and these queries are too few to fill the GPU"
    return None


def _most_short_queries(extent: Extent) -> int:
    return max(1, DECODE_TILES * (8 // extent.group))


def _has_prefill(extent: Extent) -> bool:
    """Either kernel is right for any lengths, so a wrong guess only costs time."""
    return extent.longest_query > _most_short_queries(extent)


def _processors(call: Call) -> int:
    return gpu_of(call.device).processors
