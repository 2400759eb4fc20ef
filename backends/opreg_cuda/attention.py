"""`attention` and `paged_attention`, in the variants `decode`, and `prefill` for batches with a long sequence."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from opreg import Call
from opreg.kit import Extent, declines_strides, gpu_of
from opreg_cuda import claims, nvcc
from opreg_native import attention as native

HEAD_SIZES = (64, 128, 256)
CHUNK = 16  # keys that the kernels look up together
JOB_ROWS = 128  # (token, query head) pairs in a prefill's job
DECODE_TILES = 4  # a sequence with more tiles of 8 rows is a prefill
LONG = 2048  # keys; the prefill kernel does not split them, so a few jobs with more leave the GPU idle
# Beyond these, kernels are built without their shortcuts. Released models stay below both.
LARGE_CAP = 64  # the hardware's tanh errs in proportion to the score
LARGE_SCALE = 16  # a prefill fuses the scale with the row max, which overflows the weights at scores of about 1e8

implement = partial(claims.implement, dtypes=[torch.float16, torch.bfloat16])


def declines_decode(call: Call) -> str | None:
    extent = Extent.of(call)
    if has_prefill(extent):
        return f"decodes up to {_longest_decode(extent)} queries a sequence"
    return _declines_either(call, extent, decode_tiles=extent.tokens)


def declines_prefill(call: Call) -> str | None:
    extent = Extent.of(call)
    if not has_prefill(extent):
        return "leaves a batch of short sequences to the decode kernel"
    if reason := _declines_either(call, extent, decode_tiles=DECODE_TILES * extent.sequences):
        return reason
    if nvcc.architecture(call.device) != "90a":
        return "prefills only on Hopper"
    if extent.stored != call.dtype:
        return "reads a float8 cache only for decode"
    if extent.keys == 0:
        return "has no keys to prefill with"
    jobs = (extent.tokens * extent.group + JOB_ROWS - 1) // JOB_ROWS * extent.kv_heads
    if jobs < gpu_of(call.device).processors // 3 and extent.longest_seen > LONG:
        return "does not split a prefill's keys, and these queries are too few to fill the GPU"
    return None


def has_prefill(extent: Extent) -> bool:
    """Either kernel is right for any lengths, so a wrong guess only costs time."""
    return extent.longest_query > _longest_decode(extent)


def build_of(call: Call) -> tuple[str, dict[str, object]]:
    """The source file and the macros of the kernel that takes `call`."""
    extent = Extent.of(call)
    has_registers_for_16 = extent.head_size <= 128 and not has_prefill(extent)
    defines = native.defines(call) | {"rows": 16 if extent.group > 8 and has_registers_for_16 else 8}
    defines["precise"] = may_have_large_scores(call, fuses_scale=has_prefill(extent))
    return "attention/mixed/mixed.cu" if has_prefill(extent) else "attention/decode/decode.cu", defines


def prepare(call: Call) -> native.AttentionKernel:
    extent = Extent.of(call)
    source, defines = build_of(call)
    kernel: Any = nvcc.load(native.AttentionKernel, source, nvcc.architecture(call.device), defines)
    # For each of two blocks on an SM: two partial results of up to 16 rows, in float32.
    workspace_bytes = gpu_of(call.device).processors * 2 * 2 * 16 * (int(extent.value_size) + 8) * 4
    longest_decode = _longest_decode(extent) if has_prefill(extent) else None

    def with_workspace(query: Tensor, *rest: Any) -> None:
        kernel(query, *rest, 1, query.new_empty(workspace_bytes, dtype=torch.uint8), longest_decode)

    return with_workspace


def _declines_either(call: Call, extent: Extent, decode_tiles: int) -> str | None:
    if extent.head_size not in HEAD_SIZES:
        return f"has kernels for head sizes {', '.join(map(str, HEAD_SIZES))}, not {extent.head_size}"
    if extent.block_size is not None and extent.block_size % CHUNK != 0:
        return f"needs a block size that is a multiple of {CHUNK}, not {extent.block_size}"
    if any(stride >= 2**31 for name in _stored(extent) for stride in call.tensors[name].strides[-3:]):
        return "needs the keys of a block or sequence to be under 2**31 elements apart"
    if decode_tiles * (extent.keys // CHUNK + 16) > 2**29:
        return "counts a batch's work in 32 bits, and the batch has room for too many keys"
    return declines_any_variant(call, extent)


def declines_any_variant(call: Call, extent: Extent) -> str | None:
    if call.scale is not None and call.scale <= 0:
        return "takes a row's maximum before scaling, so needs a positive scale"
    return extent.excess() or native.declines_scale(call) or declines_strides(call, "query", *_stored(extent), "out")


def may_have_large_scores(call: Call, fuses_scale: bool = True) -> bool:
    if call.soft_cap:
        return bool(call.soft_cap > LARGE_CAP)
    return fuses_scale and bool((call.scale or 0) > LARGE_SCALE)


def _stored(extent: Extent) -> tuple[str, str]:
    return ("key", "value") if extent.block_size is None else ("key_cache", "value_cache")


def _longest_decode(extent: Extent) -> int:
    return max(1, DECODE_TILES * (8 // int(extent.group)))


for function in (native.attention, native.paged_attention):
    for variant, declines in (("decode", declines_decode), ("prefill", declines_prefill)):
        features = ["strided", "float8_cache"]
        implement(function.__name__, variant=variant, features=features, declines=declines, prepare=prepare)(function)
