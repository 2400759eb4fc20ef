"""The variant `hopper`: any batch, with wgmma."""

from typing import Any

from opreg import Call
from opreg.kit import Extent, gpu_of
from opreg_cuda import nvcc
from opreg_cuda.variants import jobs, limits
from opreg_native import masked_attention

SOURCE = "attention/hopper/hopper.cu"
ROWS = 128  # of a tile
PARTIALS_PER_SM = 4
MOST_STAGES = 4
MOST_STAGED_UNITS = 8
OTHER_SHARED_BYTES = 2048  # barriers, and the queue of jobs
TUNE = {"tune_regs": 40, "tune_narrow": 75, "tune_gang": 10, "tune_box": 0, "tune_atonce": 4, "tune_fence": 1, "tune_poly": 1, "tune_early": 1, "tune_prefetch": 1}


def declines(call: Call) -> str | None:
    return declines_persistent(call, Extent.of(call)) or jobs.declines(call)


def declines_persistent(call: Call, extent: Extent) -> str | None:
    """What any kernel on csrc/attention/persistent must."""
    if nvcc.architecture(call.device) != "90a":
        return "needs Hopper"
    if extent.sequences * extent.kv_heads * (extent.keys // 64 + 1) > 2**30:
        return "counts a batch's work in 32 bits, and the batch has room for too many keys"
    return None


def defines(call: Call) -> dict[str, Any]:
    extent, macros = Extent.of(call), jobs.defines(call)
    is_float8 = extent.stored.itemsize == 1
    has_whole_chunks = extent.block_size is None or extent.block_size % limits.CHUNK == 0
    has_keys = call.tensors[limits.stored(extent)[0]].numel() > 0
    uses_tma = bool(has_whole_chunks and has_keys and not is_float8 and not macros["token_masks"])
    tiling = _fit(macros["head_size"], macros["value_size"], is_float8, gpu_of(call.device).shared_bytes)
    return macros | tiling | {"uses_tma": uses_tma} | TUNE | {"tune_regs": 56 if macros["value_size"] <= 128 else 40}


def prepare(call: Call) -> masked_attention.WithMasks:
    return jobs.load(call, SOURCE, defines(call), rows=ROWS, partials_per_sm=PARTIALS_PER_SM)


def _fit(head_size: int, value_size: int, is_float8: bool, shared_bytes: int) -> dict[str, int]:
    """The most keys in a step that the registers allow and of which two steps fit, and then as many steps as fit.

    csrc/attention/hopper/traits.cuh explains the names. Rows in shared memory are padded to panels of 128 bytes.
    """
    key_bytes, value_bytes = (-(-size // 64) * 128 for size in (head_size, value_size))
    free_bytes = shared_bytes - OTHER_SHARED_BYTES - ROWS * key_bytes
    most_keys = 128 if value_size <= 128 else 96 if value_size <= 192 else 80
    for keys in (128, 96, 64) if is_float8 else (128, 96, 80, 64):
        step_bytes = keys * (key_bytes + value_bytes)
        spare_bytes = free_bytes - 2 * step_bytes
        staged = min(spare_bytes // (3 * 32 * max(key_bytes, value_bytes) // 2), MOST_STAGED_UNITS)
        if keys <= most_keys and is_float8 and staged > 0:
            return {"keys": keys, "stages": 2, "staged_units": staged}
        if keys <= most_keys and not is_float8 and spare_bytes >= 0:
            return {"keys": keys, "stages": min(free_bytes // step_bytes, MOST_STAGES), "staged_units": 0}
    raise RuntimeError(f"no tiling fits in {shared_bytes} bytes of shared memory")
