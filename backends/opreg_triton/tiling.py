"""The tile sizes of the attention kernel."""

from dataclasses import dataclass

from opreg_triton.launch import power_of_two

DECODE_ROWS = 16  # the smallest tile that `tl.dot` takes


@dataclass(frozen=True)
class Tiling:
    rows: int
    keys: int
    warps: int
    stages: int


def key_lanes(head_size: int) -> tuple[int, int]:
    """Two powers of two, or one and 0, that cover a head."""
    whole = max(16, power_of_two(head_size))
    more = max(16, power_of_two(head_size - whole // 2))
    return (whole // 2, more) if more < whole // 2 else (whole, 0)


def value_lanes(value_size: int) -> int:
    return max(16, power_of_two(value_size))


def choose(rows: int, head_size: int, value_size: int, itemsize: int, shared_bytes: int) -> Tiling | None:
    """For sequences of `rows` rows: the fastest tiling on an H100, shrunk until it fits. None if none does."""
    k_lanes, v_lanes = sum(key_lanes(head_size)), value_lanes(value_size)
    most_rows = 32 if itemsize == 4 else min(128, 2**15 // v_lanes)  # bounds the registers for the total
    tile = max(DECODE_ROWS, min(power_of_two(rows), most_rows))
    keys, stages = (32, 2) if itemsize == 4 else (64, 2 if v_lanes > 128 else 3)
    while itemsize * (tile * (k_lanes + keys) + stages * keys * (k_lanes + v_lanes)) > shared_bytes:
        if stages > 2:
            stages -= 1
        elif keys > 32 or (keys > 16 and tile == DECODE_ROWS):
            keys //= 2
        elif tile > DECODE_ROWS:
            tile //= 2
        elif stages > 1:
            stages -= 1
        else:
            return None
    return Tiling(tile, keys, 8 if tile * v_lanes > 2**14 else 4, stages)
