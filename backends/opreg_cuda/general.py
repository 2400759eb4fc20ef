"""`attention` and `paged_attention`, in the variant `general`: what the other two decline, on any supported GPU."""

from dataclasses import asdict, dataclass
from itertools import product
from typing import Any

import torch
from torch import Tensor

from opreg import Call
from opreg.kit import Extent, gpu_of
from opreg_cuda import attention, nvcc
from opreg_native import attention as native
from opreg_native import masked_attention

SOURCE = "attention/general/general.cu"
LARGEST_HEAD = 256
RESERVED_SHARED_BYTES = 1024  # that CUDA takes for each block
RECORD_BYTES = 64  # in the workspace, for each sequence and each partial result; `Plan` checks the sum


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
        return self.rows * (row + 8) + self.keys * tiles


def declines(call: Call) -> str | None:
    extent = Extent.of(call)
    if call.alibi_slopes:
        return "has no ALiBi"
    multiple = 16 // extent.stored.itemsize
    for size in (extent.head_size, extent.value_size):
        if size > LARGEST_HEAD or size % multiple:
            return f"takes head sizes that are multiples of {multiple} up to {LARGEST_HEAD}, not {size}"
    if extent.sequences * extent.kv_heads > 2**29:
        return "counts jobs in 32 bits, and the batch has too many sequences"
    return attention.declines_any_variant(call, extent)


def defines(call: Call) -> dict[str, object]:
    extent = Extent.of(call)
    tiling, shared_bytes = _fit(call, extent)
    return (
        native.defines(call)
        | asdict(tiling)
        | {
            "shared_bytes": shared_bytes,
            "token_masks": bool(call.key_range or call.arguments.get("tree_mask")),
            "precise": attention.may_have_large_scores(call),
        }
    )


def prepare(call: Call) -> masked_attention.WithMasks:
    macros: dict[str, Any] = defines(call)
    kernel: Any = nvcc.load(native.AttentionKernel, SOURCE, nvcc.architecture(call.device), macros)
    partials = 0 if call.batch_invariant else 2 * gpu_of(call.device).processors * macros["blocks_per_sm"]
    fixed_bytes = 256 + partials * (RECORD_BYTES + macros["rows"] * (macros["value_size"] + 2) * 4)

    def with_masks(*masks: Tensor | bool | None) -> Any:
        def run(query: Tensor, key: Tensor, value: Tensor, out: Tensor, lse: Any, bounds: Any, *rest: Any) -> None:
            most_sequences = (query if bounds is None else bounds).shape[0]
            workspace = query.new_empty(fixed_bytes + (most_sequences + 1) * RECORD_BYTES, dtype=torch.uint8)
            kernel(query, key, value, out, lse, bounds, *rest, 1, workspace, None, *masks)

        return run

    return with_masks


def _fit(call: Call, extent: Extent) -> tuple[Tiling, int]:
    """The first tiling that fits, and its shared memory. The order follows FlashAttention-2's; it is not yet tuned.

    The registers allow 128 rows, or three blocks on an SM, only with values of up to 128 channels. A batch-invariant
    call's tiling must not depend on its lengths.
    """
    channels = -(-max(int(extent.head_size), int(extent.value_size)) // 16) * 16
    shapes = [(64, 2), (64, 1)]  # rows, blocks on an SM
    if extent.value_size <= 128:
        is_long = call.batch_invariant or extent.longest_query * extent.group > 64
        shapes.insert(0, (128, 2) if is_long else (64, 3))
    on_an_sm = gpu_of(call.device).shared_bytes + RESERVED_SHARED_BYTES
    for (rows, blocks), keys, slots in product(shapes, (64, 32), (4, 3, 2)):
        tiling = Tiling(rows, keys, slots, blocks)
        needed = tiling.shared_bytes(channels, extent.stored != call.dtype)
        if blocks * (needed + RESERVED_SHARED_BYTES) <= on_an_sm:
            return tiling, needed
    raise RuntimeError(f"no tiling fits in {on_an_sm} bytes of shared memory")


for function in (masked_attention.attention, masked_attention.paged_attention):
    attention.implement(
        function.__name__,
        variant="general",
        features=["strided", "float8_cache", "value_size"],
        declines=declines,
        prepare=prepare,
    )(function)
