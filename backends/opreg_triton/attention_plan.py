"""The kernels for one kind of attention call, and their grid and workspace for each call's lengths."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from opreg import Call
from opreg.kit import MOST_KEYS, Extent
from opreg_triton import launch, target, tiling
from opreg_triton.division import Division, Load
from opreg_triton.launch import Kernel
from opreg_triton.tiling import Tiling, ceil_div
from opreg_triton.traits import AttentionTraits, MergePartsTraits, code_bits
from opreg_triton.views import BAND_ROWS, ROW_TAIL, Heads

# Outside these bounds the scores are float64. In float32, a huge scale overflows the weights and a tiny one underflows,
# and the error of tanh grows with the cap until it passes float16's tolerance. Released models lie well inside.
ORDINARY_SCALES = (2.0**-40, 16.0)
ORDINARY_CAPS = (2.0**-40, 64.0)


@dataclass(slots=True)
class Lengths:
    """What the host knows of one call's lengths. The hints may be wrong, so they only shape the grid."""

    sequences: int
    tokens: int  # of all sequences
    keys: int  # as in the kernel's Batch
    is_packed: bool
    max_q_len: int | None
    max_kv_len: int | None
    cache_blocks: int = 0
    table_stride: int = 0
    tree_width: int = 0


def declines(call: Call) -> str | None:
    extent = Extent.of(call)
    shape = shape_of(call, extent)
    if not tiling.choose(1, shape, target.of(call.device)):
        return f"heads of {shape.head_size} and {shape.value_size} elements do not fit in shared memory"
    return extent.excess() or target.declines(call, extent.result)


class Plan:
    """Serves calls of any token count, length and stride. No length is read from a tensor on the host."""

    def __init__(self, call: Call, is_latent: bool = False) -> None:
        extent = Extent.of(call)
        self._shape = replace(shape_of(call, extent), is_latent=is_latent)
        self._target = target.of(call.device)
        self._kv_heads = int(extent.kv_heads)
        self._group = int(extent.group)
        self.block_size = int(extent.block_size or 1)
        self.value_size = self._shape.value_size
        self._channels = tiling.value_channels(self._shape)
        self.result = extent.result
        self._code_bits = code_bits(extent.kv_format)

        scale, soft_cap, self._window = scoring_of(call, self._shape)
        self._scoring = (abs(scale), soft_cap, self._window if call.causal else None)
        self._is_causal = bool(call.causal)
        self._has_tree_window = bool(call.arguments.get("tree_mask")) and call.window is not None

        # One tiling, and no split, make a sequence's arithmetic independent of the batch.
        self._adapts = not call.batch_invariant
        is_extreme = needs_float64(scale, soft_cap, call.arguments.get("q_scale"), call.arguments.get("k_scale"))
        # Float64 scores take twice the registers, so a prefill keeps the small tile too.
        rows = [1] * 3 if is_extreme else [tiling.DECODE_ROWS, tiling.MIDDLE_ROWS, tiling.LARGE_ROWS]
        tiles = [tile for each in rows if (tile := tiling.choose(each, self._shape, self._target))]
        self._kernels = {tile.rows: self._attention(tile, scale < 0, is_extreme) for tile in tiles}
        self._largest = tiles[-1]
        self._division = Division(tiles, self._target.processors, self._kv_heads, is_wide=self._channels > 128)
        traits = MergePartsTraits(
            self._target.sm,
            self._kv_heads,
            self._group,
            self.value_size,
            self._channels,
            has_float64_log_sums=is_extreme or call.sinks is not None,
        )
        self._merge = launch.kernel(self._target, "merge_parts", traits, num_warps=1, enable_fp_fusion=True)

    def run(
        self,
        query: Heads,
        out: Heads,
        lse: Tensor | None,
        keys: tuple[Any, ...],
        options: tuple[Any, ...],
        lengths: Lengths,
    ) -> None:
        """`keys` are the kernel's arguments from `key` to `entry_stride`, and `options` those from `sinks` on."""
        if lengths.tokens == 0:
            return
        sequences = lengths.sequences
        queries = lengths.tokens if lengths.is_packed else lengths.tokens // sequences
        tile, spare_slots = self._largest, 0
        if self._adapts:
            load = self._load(lengths, queries)
            tile = self._division.tile(load)
            spare_slots = self._division.spare_slots(load, tile)
        tiles = ceil_div(queries * self._group, tile.rows)
        slots = spare_slots + (tiles + sequences if lengths.is_packed else tiles * sequences)

        # The parts of split tiles come first, and each has over half of a spare slot's keys.
        areas = min(slots, 2 * spare_slots) * self._kv_heads
        rows = min(tile.rows, queries * self._group)
        floats = areas * (1 + rows) * (self._channels + ROW_TAIL)
        workspace = query.data.new_empty(floats, dtype=torch.float32) if self._adapts else None
        arguments = (query, out, lse, workspace, *keys, *self._scoring, *options)
        table = (lengths.cache_blocks, lengths.table_stride)
        counts = (sequences, queries, lengths.keys, *table, lengths.tree_width, spare_slots, 1 + rows)
        merging = (out, lse, workspace), (queries, 1 + rows)
        is_first = self._kernels[tile.rows].launch(slots * self._kv_heads, arguments, counts)
        self._merge.launch(areas * ceil_div(rows, BAND_ROWS), *merging)
        if is_first and self._adapts:  # so that other lengths do not stall a running server
            self._merge.compile(*merging)
            for other_rows, kernel in self._kernels.items():
                if min(other_rows, tile.rows) > tiling.DECODE_ROWS:
                    kernel.compile(arguments, counts)

    def _load(self, lengths: Lengths, queries: int) -> Load:
        sequences = max(lengths.sequences, 1)
        if lengths.is_packed:
            queries = min(queries, lengths.max_q_len or max(queries - sequences + 1, 1))
        keys = min(lengths.keys, lengths.max_kv_len or lengths.keys)
        return Load(
            sequences,
            lengths.tokens * self._group,
            queries * self._group,
            min(keys, self._window),
            diagonal=min(queries, keys) if self._is_causal and keys <= self._window else 0,
            is_even=sequences == 1 or not (lengths.is_packed or lengths.cache_blocks),
        )

    def _attention(self, tile: Tiling, is_negated: bool, is_extreme: bool) -> Kernel:
        channels, more_channels = tiling.channels_of(self._shape)
        traits = AttentionTraits(
            self._target.sm,
            self._kv_heads,
            self._group,
            self._shape.head_size,
            channels,
            more_channels,
            self.value_size,
            self._channels,
            self.block_size,
            tile.rows,
            tile.keys,
            tile.edge_keys if self._adapts else 0,
            is_negated,
            has_float64_scores=is_extreme,
            is_latent=self._shape.is_latent,
            has_tree_window=self._has_tree_window,
            is_invariant=not self._adapts,
            key_bits=self._code_bits[0],
            value_bits=self._code_bits[1],
        )
        options: dict[str, Any] = {"num_warps": tile.warps, "num_stages": tile.stages}
        if tile.registers:  # an option that AMD lacks
            options["maxnreg"] = tile.registers
        # Fused, a huge score minus the row max would leave the product's rounding error, not 0.
        options["enable_fp_fusion"] = not is_extreme
        return launch.kernel(self._target, "attention", traits, **options)


class PagedPlans:
    """A call's metadata has no addresses, so only the call itself shows whether its values lie in its keys."""

    def __init__(self, call: Call) -> None:
        self._apart = self._latent = Plan(call)
        shape = shape_of(call, Extent.of(call))
        latent = replace(shape, is_latent=True)
        may_be_latent = shape.value_size <= shape.head_size and not call.kv_format
        if may_be_latent and tiling.loaded_channels(latent) < tiling.loaded_channels(shape):
            self._latent = Plan(call, is_latent=True)

    def of(self, key_cache: Tensor, value_cache: Tensor) -> Plan:
        is_latent = key_cache.data_ptr() == value_cache.data_ptr() and key_cache.stride() == value_cache.stride()
        return self._latent if is_latent else self._apart


def shape_of(call: Call, extent: Extent) -> tiling.Shape:
    is_paged = extent.block_size is not None
    return tiling.Shape(
        int(extent.head_size), int(extent.value_size), extent.result.itemsize, extent.stored.itemsize, is_paged
    )


def scoring_of(call: Call, shape: tiling.Shape) -> tuple[float, float | None, int]:
    """The scale, the cap and the window, with their defaults filled in."""
    scale = shape.head_size**-0.5 if call.scale is None else float(call.scale)
    soft_cap = float(call.soft_cap) if call.soft_cap else None
    return scale, soft_cap, min(int(call.window or MOST_KEYS), MOST_KEYS)


def needs_float64(scale: float, soft_cap: float | None, *float8_scales: object) -> bool:
    """A `q_scale` or `k_scale` in a tensor cannot be read here, and is taken to be ordinary."""
    factor = abs(scale) * math.prod(each for each in float8_scales if isinstance(each, (int, float)))
    if factor and not ORDINARY_SCALES[0] <= factor <= ORDINARY_SCALES[1]:
        return True
    return soft_cap is not None and not ORDINARY_CAPS[0] <= soft_cap <= ORDINARY_CAPS[1]
