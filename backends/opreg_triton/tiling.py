"""The tile sizes of the attention kernel."""

from dataclasses import dataclass

from opreg.kit import Extent
from opreg_triton.launch import Target, power_of_two

DECODE_ROWS = 16  # the smallest tile that `tl.dot` takes


@dataclass(frozen=True)
class Tiling:
    rows: int
    keys: int
    warps: int
    stages: int
    registers: int | None = None  # the most that a thread may use


def key_lanes(head_size: int) -> tuple[int, int]:
    """Two powers of two, or one and 0, that cover a head."""
    whole = max(16, power_of_two(head_size))
    more = max(16, power_of_two(head_size - whole // 2))
    return (whole // 2, more) if more < whole // 2 else (whole, 0)


def value_lanes(value_size: int) -> int:
    return max(16, power_of_two(value_size))


def choose(rows: int, extent: Extent, itemsize: int, target: Target) -> Tiling | None:
    """For sequences of `rows` rows: the fastest tiling on an H100, shrunk until it fits. None if none does."""
    k_lanes, v_lanes = sum(key_lanes(extent.head_size)), value_lanes(extent.value_size)
    most_rows = 32 if itemsize == 4 else min(128, 2**15 // v_lanes)  # bounds the registers for the total
    tile = max(DECODE_ROWS, min(power_of_two(rows), most_rows))
    keys, buffers = (32, 2) if itemsize == 4 else (64, 2) if v_lanes > 128 else (64, 3)
    # Two programs on one SM hide each other's softmax, start and end: a paged prefill takes a fifth less.
    is_paired = tile == 128 and target.sm == 90 and max(k_lanes, v_lanes) <= 128 and extent.stored.itemsize == 2
    shared_bytes = target.shared_bytes // 2 if is_paired else target.shared_bytes
    if tile == 128 and v_lanes <= 128 and not is_paired:
        keys = 128

    def needed_bytes() -> int:  # small tiles pass their weights through shared memory
        return itemsize * (tile * (k_lanes + keys * (tile < 128)) + buffers * keys * (k_lanes + v_lanes)) + 2048

    while needed_bytes() > shared_bytes:
        if keys > 64 or (buffers <= 2 and (keys > 32 or (keys > 16 and tile == DECODE_ROWS))):
            keys //= 2
        elif buffers > 2 or (buffers > 1 and tile == DECODE_ROWS):
            buffers -= 1
        elif tile > DECODE_ROWS:
            tile //= 2
        else:
            return None
    # Looking up the blocks takes half of the pipeline's stages. A decode gains nothing from making that up.
    stages = 2 * buffers - 1 if extent.block_size and tile == 128 else buffers
    warps = 8 if tile == 128 or tile * v_lanes > 2**14 else 4
    return Tiling(tile, keys, warps, stages, 128 if is_paired else None)
