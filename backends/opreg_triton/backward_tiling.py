"""The tile sizes of attention's backward pass.

Hopper's for heads of 256 was the fastest of six on an H100, and that for 128 is FlexAttention's. The others were chosen
by compiling for sm_80, sm_90 and gfx942: large tiles whose unmasked loop spills few registers or none.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache

from opreg_triton.target import Target
from opreg_triton.tiling import Shape, key_channels, value_channels


@dataclass(frozen=True)
class BackwardTiling:
    """A program of `grad_query` owns rows and steps through keys. One of `grad_key_value` does the reverse."""

    owned: int
    step: int
    warps: int
    stages: int
    has_two_passes: bool = False  # one launch for dK and one for dV, as both would not fit in registers


@cache
def choose(shape: Shape, target: Target, has_float64_scores: bool = False) -> BackwardTiling | None:
    """None if not even the smallest tiling fits in shared memory."""
    k_channels = sum(key_channels(shape.head_size))
    v_channels = value_channels(shape)
    channels = k_channels + v_channels
    widest = max(k_channels, v_channels)
    for tile in _candidates(channels, shape.itemsize == 4 or has_float64_scores, target):
        if target.sm == 0:  # AMD's warps are twice as wide, and its programs keep their own tile in registers
            tile = replace(tile, warps=4, stages=1)
            elements = max(tile.owned * widest, tile.step * (channels + widest))
        else:  # one stage holds an operand a second time, transposed; small tiles pass their weights through too
            elements = (tile.owned + tile.stages * tile.step) * channels
            elements += tile.step * (widest * (tile.stages == 1) + tile.owned * (tile.owned < 128))
        if shape.itemsize * elements + 2048 <= target.shared_bytes:
            return tile
    return None


def _candidates(channels: int, is_wide: bool, target: Target) -> Iterator[BackwardTiling]:
    """The best first, for keys and values of `channels` together."""
    if target.device.type == "cpu":  # the interpreter's time goes by the number of steps
        yield BackwardTiling(128, 64, 4, 1)
    if is_wide:  # float32 has no MMA, so a thread holds whole rows; float64 scores take twice the registers
        if channels <= 256:
            yield BackwardTiling(32, 16, 8, 1)
    elif channels <= 128:  # small enough for two programs on one SM, which hide each other's softmax
        yield BackwardTiling(64, 64, 4, 3)
    elif target.sm == 90 and channels <= 512:  # `wgmma` wants 64 rows for each warpgroup
        if channels <= 256:
            yield BackwardTiling(128, 64, 8, 3)
        elif channels <= 320:
            yield BackwardTiling(128, 32, 8, 3)
        yield BackwardTiling(128, 32, 8, 3, has_two_passes=True)
        yield BackwardTiling(128, 32, 8, 2, has_two_passes=True)
    elif channels <= 512:
        if channels <= 256:
            yield BackwardTiling(128, 32, 8, 3)
            yield BackwardTiling(128, 32, 8, 2)
        yield BackwardTiling(64, 32, 8, 2)
        yield BackwardTiling(32, 32, 8, 1)
    yield BackwardTiling(16, 16, 8, 1)
