"""Staging a prefill's keys in a 16-bit scratch. csrc/attention/staging/kernel.cuh explains it."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

import torch
from torch import Tensor

from opreg import Call
from opreg.kit import MOST_KEYS, Extent
from opreg_cuda import nvcc
from opreg_cuda.variants import jobs, limits
from opreg_native import attention as native
from opreg_native import formats

SOURCE = "attention/staging/staging.cu"
MOST_SCRATCH_BYTES = 2**28
FEWEST_ROWS = 2048  # that see one key. A tile saves a fifth of its time, and a copy takes as long as two tiles
FEWEST_FLOPS = 1e11  # without the causal mask. Less is over too soon to repay two more launches


class StageKernel(Protocol):
    def __call__(
        self,
        key_cache: Tensor,
        value_cache: Tensor,
        heads_first: bool,
        cu_seqlens_q: Tensor,
        kv_lens: Tensor,
        block_table: Tensor,
        group: int,
        window: int,
        staged_keys: Tensor,  # contiguous, with heads first
        staged_values: Tensor,
        staged_table: Tensor,
        staged_lens: Tensor,
        other_lens: Tensor,
        /,
    ) -> None: ...


def pays(call: Call) -> bool:
    """By the hints. With `key_range` or a tree, unseen keys may lie in no block. `batch_invariant` needs one path."""
    extent = Extent.of(call)
    if extent.block_size is None or (extent.stored.itemsize == 2 and limits.has_whole_chunks(extent)):
        return False
    if not call.batch.cu_seqlens_q or call.key_range or call.tree_mask or call.batch_invariant:
        return False
    window = MOST_KEYS if call.window is None else call.window
    gain = 2 if extent.kv_format else 1  # codes take longer to widen, so a tile saves two fifths
    if gain * min(extent.longest_query, window) * extent.group < FEWEST_ROWS or extent.keys > MOST_KEYS // 2:
        return False
    products = extent.tokens * min(extent.longest_seen, window) * extent.kv_heads * extent.group
    channels = max(extent.head_size + extent.value_size, 256)  # smaller heads take nearly as long
    return bool(products > 0 and gain * 2 * products * channels >= FEWEST_FLOPS)


def changes_for_scratch(call: Call) -> dict[str, Any]:
    """To the macros of the build that reads the cache."""
    return {"role": jobs.PARTNER, **formats.defines(Extent.of(call).result)}


def defines(call: Call, macros: Mapping[str, Any]) -> dict[str, Any]:
    """`macros` are those of the build that reads the scratch."""
    extent = Extent.of(call)
    sizes = {name: macros[name] for name in ("dtype", "head_size", "value_size", "keys")}
    return sizes | formats.defines(extent.stored, extent.kv_format, native.cache_alignment(call))


def around(
    on_cache: Callable[..., Any], on_scratch: Callable[..., Any], call: Call, macros: Mapping[str, Any]
) -> Callable[..., Any]:
    """`on_scratch`, built with `macros`, for the sequences that get staged, and `on_cache` for the others.

    All three take a kernel's arguments from the masks on.
    """
    stage: StageKernel = nvcc.load(StageKernel, SOURCE, nvcc.architecture(call.device), defines(call, macros))
    step, sizes = macros["keys"], (macros["head_size"], macros["value_size"])

    def with_masks(*masks: Tensor | bool | None) -> Any:  # and any plans, which only `on_cache` uses
        def run(query: Tensor, key: Tensor, value: Tensor, out: Tensor, lse: Any, bounds: Tensor, *rest: Any) -> None:
            _, kv_lens, table, heads_first, *scoring = rest
            _, _, _, window, *_ = scoring
            heads, block_size = key.shape[1:3] if heads_first else (key.shape[2], key.shape[1])
            sequences, width = table.shape[0], -(-table.shape[1] * block_size // step)
            blocks = max(min(sequences * width, MOST_SCRATCH_BYTES // (2 * step * heads * sum(sizes))), 1)
            scratch = [out.new_empty(blocks, heads, step, size) for size in sizes]
            own_table = table.new_empty(sequences, width, dtype=torch.int32)
            own_lens, other_lens = table.new_empty(2, sequences, dtype=torch.int32).unbind()
            batch = bounds, kv_lens, table, query.shape[1] // heads, window  # with the group
            stage(key, value, heads_first, *batch, scratch[0], scratch[1], own_table, own_lens, other_lens)
            on_scratch(*masks[:4], True)(query, *scratch, out, lse, bounds, None, own_lens, own_table, True, *scoring)
            on_cache(*masks[:4], True, *masks[5:])(
                query, key, value, out, lse, bounds, None, other_lens, table, heads_first, *scoring
            )

        return run

    return with_masks
