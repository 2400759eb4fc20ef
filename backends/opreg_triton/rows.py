"""The launch of a kernel whose programs each own a tile of rows: the norms, the gate and the cache copies."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from opreg_triton import launch, target
from opreg_triton.tiling import ceil_div, power_of_two
from opreg_triton.traits import RowTraits

# 16 elements a thread, which is two 16-byte loads of bfloat16. Not yet tuned by measurement.
TILE_ELEMENTS = 2048
ELEMENTS_PER_WARP = 512
MOST_WARPS = 16  # AMD's are twice as wide, and a block has at most 1024 threads


class RowKernel:
    """Serves any number of rows of `size` elements, counted along `dims` dimensions."""

    def __init__(
        self, device: torch.device, name: str, size: int, dims: int, widest: int = TILE_ELEMENTS, **traits: Any
    ) -> None:
        """A tile has at most `widest` channels."""
        self.target = target.of(device)
        channels = min(power_of_two(size), widest)
        self.traits = RowTraits(
            self.target.sm, size, min(dims, 3), max(1, TILE_ELEMENTS // channels), channels, **traits
        )
        self.tiles_per_row = ceil_div(size, channels)
        warps = min(max(TILE_ELEMENTS, channels) // ELEMENTS_PER_WARP, MOST_WARPS)
        # Without fused multiply-adds, the bits do not depend on what the compiler makes of the code around.
        self._kernel = launch.kernel(self.target, name, self.traits, num_warps=warps, enable_fp_fusion=False)

    def count_tiles(self, rows: Sequence[int]) -> int:
        """Down the rows, whose shape is `rows`."""
        return ceil_div(math.prod(rows), self.traits.rows)

    def launch(self, programs: int, rows: Sequence[int], arguments: tuple[Any, ...], *counts: int) -> None:
        """The kernel's parameters are `arguments`, the three of `kernels.rows.COUNTS`, and `counts`."""
        *_, middles, inners = 1, 1, *rows
        self._kernel.launch(programs, arguments, (math.prod(rows), middles, inners, *counts))
