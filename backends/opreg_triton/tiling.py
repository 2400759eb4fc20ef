"""The tile sizes of the attention kernel."""

from dataclasses import dataclass
from functools import cache

from opreg_triton.target import Target

DECODE_ROWS = 16  # the smallest tile that `tl.dot` takes


@dataclass(frozen=True)
class Shape:
    """All that a tiling depends on in a call."""

    head_size: int
    value_size: int
    itemsize: int
    stored_itemsize: int  # of the keys and values
    is_paged: bool
    is_latent: bool = False  # the values are the keys' first elements, as in MLA, and one load serves as both


@dataclass(frozen=True)
class Tiling:
    rows: int
    keys: int
    warps: int
    stages: int
    registers: int | None = None  # the most that a thread may use


def power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def key_channels(head_size: int) -> tuple[int, int]:
    """Two powers of two, or one and 0, that cover a head."""
    whole = max(16, power_of_two(head_size))
    more = max(16, power_of_two(head_size - whole // 2))
    return (whole // 2, more) if more < whole // 2 else (whole, 0)


def value_channels(shape: Shape) -> int:
    """Under 64 only if the keys are too. On an H100, Triton 3.6 miscompiles 32 beside keys of 96."""
    return max(16, power_of_two(shape.value_size), min(power_of_two(shape.head_size), 64))


def channels_of(shape: Shape) -> tuple[int, int]:
    """Like `key_channels`. In a latent cache the first are those of the value."""
    if not shape.is_latent:
        return key_channels(shape.head_size)
    first = value_channels(shape)
    return first, max(16, power_of_two(shape.head_size - first)) if shape.head_size > first else 0


def loaded_channels(shape: Shape) -> int:
    """Of one key and its value."""
    return sum(channels_of(shape)) + (0 if shape.is_latent else value_channels(shape))


@cache
def choose(rows: int, shape: Shape, target: Target) -> Tiling | None:
    """For sequences of `rows` rows: the fastest tiling on an H100, shrunk until it fits. None if none does."""
    k_channels = sum(channels_of(shape))
    v_channels = value_channels(shape)
    most_rows = 32 if shape.itemsize == 4 else min(128, 2**15 // v_channels)  # bounds the accumulator's registers
    tile = max(DECODE_ROWS, min(power_of_two(rows), most_rows))
    keys = 32 if shape.itemsize == 4 else 64
    buffers = 2 if shape.itemsize == 4 or v_channels > 128 else 3
    # Two programs on one SM hide each other's softmax, start and end: a paged prefill takes a fifth less.
    is_paired = tile == 128 and target.sm == 90 and max(k_channels, v_channels) <= 128 and shape.stored_itemsize == 2
    shared_bytes = target.shared_bytes // 2 if is_paired else target.shared_bytes
    if tile == 128 and v_channels <= 128 and not is_paired:
        keys = 128

    def needed_bytes() -> int:  # small tiles pass their weights through shared memory
        elements = tile * (k_channels + keys * (tile < 128)) + buffers * keys * loaded_channels(shape)
        return shape.itemsize * elements + 2048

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
    stages = 2 * buffers - 1 if shape.is_paged and tile == 128 else buffers
    warps = 8 if tile == 128 or tile * v_channels > 2**14 else 4
    return Tiling(tile, keys, warps, stages, 128 if is_paired else None)
