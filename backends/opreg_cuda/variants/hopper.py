"""The variant `hopper`: any batch, with wgmma."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from opreg import Call
from opreg.kit import FLOAT8, Extent, gpu_of
from opreg_cuda.variants import jobs, persistent, prefixes, staging
from opreg_native import attention as native
from opreg_reference.formats import HEADER_BYTES

SOURCE = "attention/hopper/hopper.cu"
ROWS = 128  # of a tile
MOST_STAGED_UNITS = 8
OTHER_SHARED_BYTES = 2048  # barriers, and the queue of jobs


def declines(call: Call) -> str | None:
    return persistent.declines(call, Extent.of(call)) or jobs.declines(call)


def defines(call: Call) -> dict[str, Any]:
    role = jobs.PARTNER if staging.pays(call) else prefixes.role_of(call)
    changes = {"role": role, **persistent.loading(call, Extent.of(call), ROWS)}
    return _defines(call, changes, has_short_steps=bool(call.batch_invariant))


def prepare(call: Call) -> native.WithMasks:
    load = partial(persistent.load, call, SOURCE, rows=ROWS)
    usual = load(build := defines(call))
    if staging.pays(call):
        macros = for_scratch(call)
        usual = staging.around(usual, load(macros), call, macros)
    return persistent.with_plans(usual, call, build, for_runs)


def for_runs(call: Call) -> prefixes.RunKernel:
    macros = _defines(call, persistent.loading(call, Extent.of(call), rows=0), has_short_steps=True)
    return prefixes.RunKernel(SOURCE, macros, ROWS)


def for_scratch(call: Call) -> dict[str, Any]:
    changes = staging.changes_for_scratch(call) | {"reads_once": False, "uses_tma": True}
    return _defines(call, changes, has_short_steps=False)


def _defines(call: Call, changes: Mapping[str, Any], has_short_steps: bool) -> dict[str, Any]:
    macros = {**jobs.defines(call), "scaled": Extent.of(call).stored in FLOAT8, **changes}
    macros |= _fit(macros, gpu_of(call.device).shared_bytes, has_short_steps)
    return macros | persistent.strips(call, macros["keys"])


def panel_bytes(size: int) -> int:
    """Of a row of 16-bit elements in shared memory, where it is padded to panels of 128 bytes."""
    return -(-size // 64) * 128


def _fit(macros: dict[str, Any], shared_bytes: int, has_short_steps: bool) -> dict[str, int]:
    """The most keys in a step that the registers allow and of which two steps fit.

    Short steps suit the many short runs of shared prefixes, and every loader takes them, as batch invariance needs.
    csrc/attention/hopper/traits.cuh explains the names.
    """
    value_size, is_narrow, uses_tma = macros["value_size"], macros["cache_dtype"].itemsize == 1, macros["uses_tma"]
    key_bytes, value_bytes = panel_bytes(macros["head_size"]), panel_bytes(value_size)
    free_bytes = shared_bytes - OTHER_SHARED_BYTES - ROWS * key_bytes
    # Of 32 narrow rows, as they arrive.
    unit_bytes = max(key_bytes * macros["key_bits"], value_bytes * macros["value_bits"]) * 2 if is_narrow else 1
    unit_bytes += 32 * HEADER_BYTES * (macros["cache_dtype"] == torch.uint8)
    in_registers = 192 if value_size <= 64 else 160 if value_size <= 128 else 96 if value_size <= 192 else 80
    most_keys = in_registers if uses_tma and not has_short_steps else min(in_registers, 128)
    for keys in (128, 96, 64) if is_narrow else (192, 160, 128, 96, 80, 64):
        # A second warpgroup of loaders takes registers from the consumers. It pays where they wait for the loaders.
        loaders = 7 if keys == 128 and (is_narrow or macros["reads_once"]) else 3
        step_bytes = keys * (key_bytes + value_bytes)
        spare_bytes = free_bytes - 2 * step_bytes
        staged = min(spare_bytes // (loaders * unit_bytes), MOST_STAGED_UNITS)
        if keys <= most_keys and staged >= is_narrow:
            is_deep = not (uses_tma or is_narrow or macros["reads_once"]) and spare_bytes >= step_bytes
            return {"keys": keys, "stages": 2 + is_deep, "loaders": loaders, "staged_units": staged * is_narrow}
    raise RuntimeError(f"no tiling fits in {shared_bytes} bytes of shared memory")
