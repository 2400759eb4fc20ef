"""The variant `general`: any batch, on any supported GPU, with mma.sync."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from itertools import product
from typing import Any

import torch

from opreg import Call
from opreg.kit import Extent, gpu_of
from opreg_cuda.variants import jobs, prefixes, staging
from opreg_native import attention as native

SOURCE = "attention/general/general.cu"
RESERVED_SHARED_BYTES = 1024  # that CUDA takes for each block


@dataclass(frozen=True)
class Tiling:
    """csrc/attention/general/traits.cuh explains these, and lays out the shared memory."""

    rows: int
    keys: int
    slots: int
    blocks_per_sm: int

    def shared_bytes(self, macros: Mapping[str, Any]) -> int:
        key, value = (-(-macros[size] // 16) * 16 for size in ("head_size", "value_size"))
        row: int = 2 * (max(key, value) + 8)
        stored: int = max(key * macros["key_bits"], value * macros["value_bits"]) // 8
        stored += 16 * (macros["cache_dtype"] == torch.uint8)  # for the header
        tiles = self.slots * row if macros["key_bits"] == 16 else self.slots * stored + 2 * row
        return self.rows * row + self.keys * tiles


def declines(call: Call) -> str | None:
    return jobs.declines(call)


def defines(call: Call) -> dict[str, Any]:
    """A batch-invariant call's tiling must not depend on its lengths."""
    extent = Extent.of(call)
    is_long = extent.value_size <= 128 and (call.batch_invariant or extent.longest_query * extent.group > 64)
    return _defines(call, is_long, {"role": jobs.PARTNER if _stages(call) else prefixes.role_of(call)})


def prepare(call: Call) -> native.WithMasks:
    def load(macros: dict[str, Any]) -> native.WithMasks:
        partials_per_sm = 0 if call.batch_invariant else 2 * macros["blocks_per_sm"]
        return jobs.load(call, SOURCE, macros, rows=macros["rows"], partials_per_sm=partials_per_sm)

    usual = load(defines(call))
    if _stages(call):
        macros = for_scratch(call)
        usual = staging.around(usual, load(macros), call, macros)
    return prefixes.before(usual, call, for_runs(call), SOURCE) if prefixes.may_pay(call) else usual


def for_scratch(call: Call) -> dict[str, Any]:
    return _defines(call, True, staging.changes_for_scratch(call))


def for_runs(call: Call) -> prefixes.RunKernel:
    """A warp without rows only loads, so the largest tiles serve a sequence's own keys too."""
    macros = _defines(call, True, {})
    return prefixes.RunKernel(SOURCE, macros, macros["rows"], macros["blocks_per_sm"])


def _stages(call: Call) -> bool:
    """This kernel gathers 16-bit rows and widens float8 about as fast as it would load a scratch."""
    return bool(call.arguments.get("kv_format")) and staging.pays(call)


def _defines(call: Call, is_long: bool, changes: Mapping[str, Any]) -> dict[str, Any]:
    macros = {**jobs.defines(call), **changes}
    tiling, shared_bytes = _fit(call, macros, is_long)
    return macros | asdict(tiling) | {"shared_bytes": shared_bytes}


def _fit(call: Call, macros: Mapping[str, Any], is_long: bool) -> tuple[Tiling, int]:
    """The first tiling that fits, and its shared memory. The order follows FlashAttention-2's.

    The registers allow 128 rows, or three blocks on an SM, only with values of up to 128 channels. With 128 rows, a
    longer ring than two slots is slower on an H100.
    """
    shapes = [(64, 2), (64, 1)]  # rows, blocks on an SM
    if macros["value_size"] <= 128:
        shapes.insert(0, (128, 2) if is_long else (64, 3))
    on_an_sm = gpu_of(call.device).shared_bytes + RESERVED_SHARED_BYTES
    for (rows, blocks), keys, slots in product(shapes, (64, 32), (4, 3, 2)):
        tiling = Tiling(rows, keys, 2 if rows == 128 else slots, blocks)
        needed = tiling.shared_bytes(macros)
        if blocks * (needed + RESERVED_SHARED_BYTES) <= on_an_sm:
            return tiling, needed
    raise RuntimeError(f"no tiling fits in {on_an_sm} bytes of shared memory")
