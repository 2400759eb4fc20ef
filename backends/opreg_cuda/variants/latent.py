"""The variant `latent`: DeepSeek's MLA, whose keys are its values and a few rotary channels more, and heads of 512."""

from typing import Any

from opreg import Call
from opreg.kit import Extent
from opreg_cuda.variants import jobs, persistent, prefixes
from opreg_native import attention as native

SOURCE = "attention/latent/latent.cu"
ROWS = 64  # of a tile
KEYS = 64  # of a step
VALUE_SIZES = (256, 512)
MOST_ROTARY_CHANNELS = 64


def declines(call: Call) -> str | None:
    extent = Extent.of(call)
    if extent.kv_format:
        return "reads no kv_format"
    rotary = extent.head_size - extent.value_size
    fewest = 1 if extent.value_size <= 256 else 0  # `hopper` takes heads of 256
    if extent.value_size not in VALUE_SIZES or not fewest <= rotary <= MOST_ROTARY_CHANNELS:
        sizes = " or ".join(map(str, VALUE_SIZES))
        return f"takes values of {sizes} channels, and keys of up to {MOST_ROTARY_CHANNELS} more"
    return persistent.declines(call, extent) or jobs.declines(call, largest_head=extent.head_size)


def defines(call: Call) -> dict[str, Any]:
    return _defines(call, ROWS) | {"role": prefixes.role_of(call)}


def prepare(call: Call) -> native.WithMasks:
    build = defines(call)
    return persistent.with_plans(persistent.load(call, SOURCE, build, rows=ROWS), call, build, for_runs)


def for_runs(call: Call) -> prefixes.RunKernel:
    return prefixes.RunKernel(SOURCE, _defines(call, rows=0), ROWS)


def _defines(call: Call, rows: int) -> dict[str, Any]:
    tiling = {"keys": KEYS, **persistent.loading(call, Extent.of(call), rows), **persistent.strips(call, KEYS)}
    return jobs.defines(call) | tiling
