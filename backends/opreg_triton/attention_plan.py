"""The kernels for one kind of attention call, and their grid and workspace for each call's lengths."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from opreg import Call
from opreg.kit import MOST_KEYS, Extent
from opreg_triton import launch, target, tiling
from opreg_triton.launch import Kernel
from opreg_triton.tiling import ceil_div, power_of_two
from opreg_triton.traits import AttentionTraits, MergePartsTraits, code_bits
from opreg_triton.views import Heads, Workspace

# Split keys make whole waves of programs: one, or more once a part would exceed KEYS_PER_PART.
PROGRAMS_PER_PROCESSOR = 2
KEYS_PER_PART = 1024
MOST_WAVES = 8
# The merge takes this many rows of the output, on the whole GPU, in the time that one program takes for one key.
ROWS_PER_KEY = 8
MOST_PREFILL_FLOATS = 2**26  # of a workspace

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
        self._wave = max(1, self._target.processors * PROGRAMS_PER_PROCESSOR // self._kv_heads)
        self._one_token_rows = power_of_two(self._group)
        self.block_size = int(extent.block_size or 1)
        self.value_size = self._shape.value_size
        self.result = extent.result
        self._code_bits = code_bits(extent.kv_format)

        scale, soft_cap, self._window = scoring_of(call, self._shape)
        self._scoring = (abs(scale), soft_cap, self._window if call.causal else None)
        self._has_tree_window = bool(call.arguments.get("tree_mask")) and call.window is not None

        # One tiling, and no split, make a sequence's arithmetic independent of the batch.
        self._adapts = not call.batch_invariant
        is_extreme = needs_float64(scale, soft_cap, call.arguments.get("q_scale"), call.arguments.get("k_scale"))
        # Float64 scores take twice the registers, so a prefill keeps the small tile too.
        self._decode_rows, self._decode = self._attention(self._group, scale < 0, is_extreme)
        self._prefill_rows, self._prefill = self._attention(1 if is_extreme else MOST_KEYS, scale < 0, is_extreme)
        traits = MergePartsTraits(
            self._target.sm,
            self._kv_heads,
            heads=self._kv_heads * self._group,
            size=self.value_size,
            at_once=max(1, 4096 // power_of_two(self.value_size)),
            has_float64_log_sums=is_extreme or call.sinks is not None,
        )
        self._merge = launch.kernel(self._target, "merge_parts", traits, enable_fp_fusion=True)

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
        tokens = lengths.tokens
        sequences = lengths.sequences
        if tokens == 0:
            return
        if lengths.is_packed:
            queries = tokens
            longest_query = min(tokens, lengths.max_q_len or max(tokens - sequences + 1, 1))
        else:
            queries = longest_query = tokens // sequences
        is_decode = self._adapts and (longest_query == 1 or longest_query * self._group <= tiling.DECODE_ROWS)
        tile_rows = self._decode_rows if is_decode else self._prefill_rows
        tiles = ceil_div(queries * self._group, tile_rows)
        tiles = tiles + sequences if lengths.is_packed else tiles * sequences

        rows = tokens * self._kv_heads * self._group
        longest_seen = min(lengths.keys, lengths.max_kv_len or lengths.keys, self._window + longest_query)
        waves = max(tiles * longest_seen // (self._wave * KEYS_PER_PART), 1) if is_decode else 1
        spare_slots = self._wave * min(waves, MOST_WAVES)
        program_rows = min(tile_rows, self._one_token_rows) if queries == 1 else tile_rows
        capacity = ceil_div((tiles + spare_slots) * self._kv_heads * program_rows, 16) * 16
        floats = capacity * (self.value_size + 2) + 4 * rows
        if is_decode or (self._adapts and floats <= MOST_PREFILL_FLOATS and self._gains(lengths, longest_seen)):
            workspace = Workspace(query.data.new_empty(floats, dtype=torch.float32), capacity, program_rows)
        else:
            workspace, spare_slots = None, 0

        (self._decode if is_decode else self._prefill).launch(
            (tiles + spare_slots) * self._kv_heads,
            (query, out, lse, workspace, *keys, *self._scoring, *options),
            (
                sequences,
                queries,
                lengths.keys,
                lengths.cache_blocks,
                lengths.table_stride,
                lengths.tree_width,
                spare_slots,
            ),
        )
        if workspace is not None:
            self._merge.launch(rows, (out, lse, workspace), (queries,))

    def _gains(self, lengths: Lengths, longest_seen: int) -> bool:
        """Whether splitting a prefill's keys saves more time than the merge takes.

        Unsplit, processors stand idle while the longest tile walks its keys: those that got no tile or, beside other
        sequences, about half. A block table's width alone does not show that any sequence is long.
        """
        rows = lengths.tokens * self._group
        tiles = max(ceil_div(rows, self._prefill_rows), lengths.sequences)
        idle = 1 - tiles * self._kv_heads / self._target.processors
        if lengths.is_packed and lengths.sequences > 1 and lengths.max_kv_len:
            idle = max(idle, 0.5)
        return idle * longest_seen * ROWS_PER_KEY > rows * self._kv_heads

    def _attention(self, rows: int, is_negated: bool, is_extreme: bool) -> tuple[int, Kernel]:
        """A tile's rows and the kernel, for sequences of `rows` rows."""
        tile = tiling.choose(rows, self._shape, self._target)
        assert tile, "`declines` has ruled this out"
        channels, more_channels = tiling.channels_of(self._shape)
        traits = AttentionTraits(
            self._target.sm,
            self._kv_heads,
            self._group,
            self._shape.head_size,
            channels,
            more_channels,
            self.value_size,
            tiling.value_channels(self._shape),
            self.block_size,
            tile.rows,
            tile.keys,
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
        return tile.rows, launch.kernel(self._target, "attention", traits, **options)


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
