"""The variant `general`: any batch, on any supported GPU, with mma.sync."""

from dataclasses import asdict, dataclass
from itertools import product
from typing import Any

from opreg import Call
from opreg.kit import Extent, gpu_of
from opreg_cuda.variants import jobs, prefixes
from opreg_native import masked_attention

SOURCE = "attention/general/general.cu"
RESERVED_SHARED_BYTES = 1024  # that CUDA takes for each block


@dataclass(frozen=True)
class Tiling:
    """csrc/attention/general/traits.cuh explains these, and lays out the shared memory."""

    rows: int
    keys: int
    slots: int
    blocks_per_sm: int

    def shared_bytes(self, channels: int, is_float8: bool) -> int:
        row = 2 * (channels + 8)
        tiles = self.slots * channels + 2 * row if is_float8 else self.slots * row
        return self.rows * row + self.keys * tiles


def declines(call: Call) -> str | None:
    return jobs.declines(call)


def defines(call: Call) -> dict[str, Any]:
    """A batch-invariant call's tiling must not depend on its lengths."""
    extent = Extent.of(call)
    is_long = extent.value_size <= 128 and (call.batch_invariant or extent.longest_query * extent.group > 64)
    return _defines(call, is_long) | {"role": prefixes.role_of(call)}


def prepare(call: Call) -> masked_attention.WithMasks:
    macros = defines(call)
    partials_per_sm = 0 if call.batch_invariant else 2 * macros["blocks_per_sm"]
    usual = jobs.load(call, SOURCE, macros, rows=macros["rows"], partials_per_sm=partials_per_sm)
    return prefixes.before(usual, call, for_runs(call), SOURCE) if prefixes.may_pay(call) else usual


def for_runs(call: Call) -> prefixes.RunKernel:
    """A warp without rows only loads, so the largest tiles serve a sequence's own keys too."""
    macros = _defines(call, is_long=True)
    return prefixes.RunKernel(SOURCE, macros, macros["rows"], macros["blocks_per_sm"])


def _defines(call: Call, is_long: bool) -> dict[str, Any]:
    tiling, shared_bytes = _fit(call, Extent.of(call), is_long)
    return jobs.defines(call) | asdict(tiling) | {"shared_bytes": shared_bytes}


def _fit(call: Call, extent: Extent, is_long: bool) -> tuple[Tiling, int]:
    """The first tiling that fits, and its shared memory. The order follows FlashAttention-2's.

    The registers allow 128 rows, or three blocks on an SM, only with values of up to 128 channels. With 128 rows, a
    longer ring than two slots is slower on an H100.
    """
    channels = -(-max(int(extent.head_size), int(extent.value_size)) // 16) * 16
    shapes = [(64, 2), (64, 1)]  # rows, blocks on an SM
    if extent.value_size <= 128:
        shapes.insert(0, (128, 2) if is_long else (64, 3))
    on_an_sm = gpu_of(call.device).shared_bytes + RESERVED_SHARED_BYTES
    for (rows, blocks), keys, slots in product(shapes, (64, 32), (4, 3, 2)):
        tiling = Tiling(rows, keys, 2 if rows == 128 else slots, blocks)
        needed = tiling.shared_bytes(channels, extent.stored != extent.result)
        if blocks * (needed + RESERVED_SHARED_BYTES) <= on_an_sm:
            return tiling, needed
    raise RuntimeError(f"no tiling fits in {on_an_sm} bytes of shared memory")
