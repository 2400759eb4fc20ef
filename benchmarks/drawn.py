"""A server's steps, drawn at random, so that no kernel can be tuned for them.

Each has a real model's heads, shared among 1 to 8 GPUs. Counts and lengths are uniform in their logarithm.
"""

import math
import random
from dataclasses import replace
from itertools import cycle, islice

from benchmarks.architectures import MODELS
from benchmarks.rows import Row
from benchmarks.steps import Lengths, Step, label

COUNT = 60
KINDS = ("decode", "verify", "chunk", "decode", "prompts", "mixed")
RANKS = {1: 3, 2: 1, 4: 1, 8: 1}  # with their weights
BLOCK_SIZES = {1: 1, 16: 3, 32: 1, 64: 1}
FLOAT8_SHARE = 0.2
MOST_KEY_ELEMENTS = 2**29  # 2 GB of 16-bit keys and values
GAIN = 4.0  # real scores spread more widely than those of normal inputs


class Dice(random.Random):
    def size(self, least: int, most: int) -> int:
        return round(math.exp(self.uniform(math.log(least), math.log(most))))

    def weighted(self, weights: dict[int, int]) -> int:
        return self.choices(list(weights), list(weights.values()))[0]

    def running(self, sequences: int, queries: int, room: int) -> tuple[Lengths, ...]:
        """Sequences that are generating, with contexts up to eight times apart and at most about `room` keys."""
        longest = self.size(256, min(2**16, room // sequences))
        return tuple(Lengths(queries, self.size(longest // 8, longest) + queries) for _ in range(sequences))

    def lengths(self, kind: str, room: int) -> tuple[Lengths, ...]:
        if kind == "decode":
            return self.running(self.size(1, 256), 1, room)
        if kind == "verify":
            return self.running(self.size(1, 128), self.randint(2, 8), room)
        if kind == "prompts":
            tokens = [self.size(32, 6000) for _ in range(self.size(1, 12))]
            return tuple(map(Lengths, tokens, tokens))
        queries, prefix = self.size(16, 4096), self.size(512, 32768)
        decodes = self.running(self.size(4, 128), 1, room) if kind == "mixed" else ()
        return Lengths(queries, prefix + queries), *decodes


def rows(seed: int) -> list[Row]:
    return [step.row(name, kind=kind) for name, kind, step in steps(seed)]


def steps(seed: int) -> list[tuple[str, str, Step]]:
    """Each with its name and its kind."""
    dice = Dice(seed)
    return [_draw(dice, number, kind) for number, kind in enumerate(islice(cycle(KINDS), COUNT))]


def _draw(dice: Dice, number: int, kind: str) -> tuple[str, str, Step]:
    name, whole = dice.choice(list(MODELS.items()))
    ranks = min(dice.weighted(RANKS), whole.kv_heads)
    model = replace(whole, query_heads=whole.query_heads // ranks, kv_heads=whole.kv_heads // ranks)
    lengths = dice.lengths(kind, MOST_KEY_ELEMENTS // (model.kv_heads * model.head_size))
    block_size = dice.weighted(BLOCK_SIZES)
    float8 = dice.random() < FLOAT8_SHARE and not model.has_sinks
    title = f"#{number:02} {name} tp={ranks} {kind} {label(lengths)} block={block_size}{' float8' * float8}"
    return title, kind, Step(model, lengths, block_size=block_size, float8=float8, gain=GAIN)
