"""How a call of attention is divided among programs: which tile it takes, and how far its keys may be split.

The host knows only the call's sizes and hints. The kernel's `locate` gives the spare slots to the sequences that are
long. The constants are fitted to drawn steps on an H200.
"""

import math
from dataclasses import dataclass

from opreg_triton.tiling import Tiling, ceil_div

MERGE_KEYS = 256  # the merge takes as long as one program does for so many
SHORT_KEYS = 2048  # tiles with no more even out by themselves, once there is a wave of them
WAVES = 2  # of parts, if there are SHORT_KEYS for each
MOST_EVEN_WAVES = 4
START_KEYS = 512  # a part's start and end take as long as so many keys
LARGE_STEP = 1.5  # a step of the large tile over one of the middle tile, in time
LEAST_LARGE_KEYS = 1024  # for each program of a wave


@dataclass(slots=True)
class Load:
    """What the host knows of a call's work. A wrong hint costs only time."""

    sequences: int
    rows: int  # of all sequences, for one KV head
    most_rows: int  # of one sequence
    most_keys: int  # that one tile sees
    diagonal: int  # how many fewer the sequence's first tile sees than its last
    is_even: bool  # whether all sequences have the same lengths

    def tiles(self, tile: Tiling) -> int:
        """At most so many, for one KV head."""
        by_sequence = self.sequences * ceil_div(self.most_rows, tile.rows)
        return min(by_sequence, ceil_div(self.rows, tile.rows) + self.sequences - 1)


class Division:
    def __init__(self, tiles: list[Tiling], processors: int, kv_heads: int, is_wide: bool) -> None:
        """`tiles` are the small, the middle and the large one. Wide heads make the middle one slow."""
        self._small, self._middle, self._large = tiles
        self._processors = processors / kv_heads
        self._is_wide = is_wide

    def tile(self, load: Load) -> Tiling:
        if load.most_rows <= self._small.rows:
            return self._small
        tiles, wave = load.tiles(self._large), self._wave(self._large)
        if tiles * LARGE_STEP > load.tiles(self._middle):  # most of a large tile's rows would be empty
            return self._middle
        if self._is_wide:
            return self._large
        # Two large tiles on one SM are each slow, so the longest of few would end long after the others.
        is_skewed = not load.is_even or 2 * load.diagonal > load.most_keys
        has_tail = is_skewed and self._large.resident > 1 and tiles < 2 * wave
        return self._middle if has_tail or tiles * load.most_keys < wave * LEAST_LARGE_KEYS else self._large

    def spare_slots(self, load: Load, tile: Tiling) -> int:
        """Into about so many parts all of a KV head's keys are cut. With 0, none is split."""
        tiles, wave, keys = load.tiles(tile), self._wave(tile), load.most_keys
        if keys <= MERGE_KEYS:
            return 0
        if load.is_even:
            choices = (max(1, waves * wave // tiles) for waves in range(MOST_EVEN_WAVES + 1))
            parts = min(choices, key=lambda parts: _time(load, tiles * parts / wave, parts))
            return 0 if parts == 1 else tiles * parts
        if (tiles >= wave and keys <= SHORT_KEYS) or (tiles >= 2 * wave and load.diagonal == keys):
            return 0
        waves = WAVES if tiles * keys >= WAVES * wave * SHORT_KEYS else 1
        # Each tile's parts are rounded up. A few decodes' beyond a wave cost little, but a prefill's take a whole one.
        return waves * wave - min(tiles // 4 if tile is self._small else tiles, wave // 4)

    def _wave(self, tile: Tiling) -> int:
        """One KV head's share of the programs that run at once."""
        return max(1, int(self._processors * tile.resident))


def _time(load: Load, waves: float, parts: int) -> float:
    """In keys. What all tiles see takes whole waves, and the diagonal evens out."""
    common = load.most_keys - load.diagonal
    steps = max(math.ceil(waves) * common + waves * load.diagonal / 2, load.most_keys) / parts
    return steps + START_KEYS * max(waves, 1) + MERGE_KEYS * (parts > 1)
