"""The tile sizes of the attention kernel."""

from dataclasses import dataclass
from functools import cache

from opreg_triton.target import Target

DECODE_ROWS = 16  # the smallest tile that `tl.dot` takes
MIDDLE_ROWS = 64  # the smallest that Hopper's own matrix instruction takes
LARGE_ROWS = 128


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
    registers: int | None  # the most that a thread may use
    edge_keys: int  # of a step that needs a mask, in a loop of its own; 0 if one loop masks all steps
    resident: int  # programs that share an SM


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
    """For sequences of `rows` rows: the fastest tiling on Hopper, shrunk until it fits. None if none does."""
    k_channels = sum(channels_of(shape))
    v_channels = value_channels(shape)
    width = max(k_channels, v_channels)
    most_rows = 32 if shape.itemsize == 4 else min(LARGE_ROWS, 2**15 // v_channels)  # for the accumulator's registers
    tile = max(DECODE_ROWS, min(power_of_two(rows), most_rows))
    keys = 32 if shape.itemsize == 4 else 64
    buffers = 2 if shape.itemsize == 4 or v_channels > 128 else 3
    shared_bytes, registers, resident = target.shared_bytes, None, 2
    is_tuned = target.sm == 90 and shape.itemsize == 2 and width <= 256
    is_plain = is_tuned and width <= 128 and shape.stored_itemsize == 2
    if tile == LARGE_ROWS and is_plain:  # two programs on one SM hide each other's softmax, start and end
        shared_bytes, registers = shared_bytes // 2, 128
    elif tile == LARGE_ROWS and v_channels <= 128:
        keys = 128
    elif tile == MIDDLE_ROWS and is_tuned and width <= 64:
        keys, buffers, registers, resident = 128, 2, 168, 3
    elif tile == MIDDLE_ROWS and is_tuned and width > 128:
        keys = 32
    elif tile == DECODE_ROWS and is_plain and shape.is_paged:
        keys, resident = 128, 3 if width <= 64 else 2

    def needed_bytes() -> int:  # small tiles pass their weights through shared memory
        elements = tile * (k_channels + keys * (tile < LARGE_ROWS)) + buffers * keys * loaded_channels(shape)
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
    # Looking up the blocks takes half of the pipeline's stages. A 16-bit decode gains nothing from making that up.
    makes_up = tile == LARGE_ROWS or (is_tuned and (tile == MIDDLE_ROWS or shape.stored_itemsize == 1))
    stages = 2 * buffers - 1 if shape.is_paged and makes_up else buffers
    warps = 8 if tile == LARGE_ROWS or tile * v_channels > 2**14 else 4
    # A decode waits for memory, and gains nothing from a second loop without masks.
    edge_keys = 0 if tile == DECODE_ROWS else max(keys // 2, min(keys, 32))
    return Tiling(tile, keys, warps, stages, registers, edge_keys, resident if warps == 4 or registers else 1)
