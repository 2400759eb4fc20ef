"""The rows for DeepSeek's latent attention (MLA): absorbed decode, prefill and the cache writes."""

from dataclasses import replace

from benchmarks import layer
from benchmarks.attention_peers import FLASHMLA_BLOCK_SIZE
from benchmarks.drawn import Dice
from benchmarks.rows import Model, Row
from benchmarks.steps import Dense, Lengths, Step, even, label

KEY_SIZE, VALUE_SIZE = 192, 128  # before the projections are absorbed
RAGGED = ((16, 48, 1), (128, 48, 1), (32, 96, 2), (64, 12, 4))  # heads, sequences, queries


def _decode(heads: int, lengths: tuple[Lengths, ...], kind: str, block_size: int = FLASHMLA_BLOCK_SIZE) -> Row:
    model = Model(heads, 1, layer.LATENT + layer.ROTARY, value_size=layer.LATENT, scale=KEY_SIZE**-0.5)
    step = Step(model, lengths, block_size=block_size, latent=True)
    return step.row(f"H={heads} decode {label(lengths)} block={block_size}", kind=kind)


def _ragged(dice: Dice, sequences: int, queries: int) -> tuple[Lengths, ...]:
    return tuple(Lengths(queries, dice.size(256, 16384)) for _ in range(sequences))


def _prefill(heads: int, sequences: int) -> Row:
    model = Model(heads, heads, KEY_SIZE, value_size=VALUE_SIZE)
    return Dense(model, sequences, 4096).row(f"H={heads} {KEY_SIZE}/{VALUE_SIZE} prefill", kind="prefill")


def rows(seed: int) -> list[Row]:
    dice = Dice(seed)
    shapes = even(1, 32768), even(64, 4096), even(64, 4096, 2)
    return [
        *(_decode(heads, lengths, "decode") for heads in (16, 128) for lengths in shapes),
        *(_decode(heads, _ragged(dice, *sizes), "ragged") for heads, *sizes in RAGGED),
        *(_decode(heads, even(64, 4096), "other shapes") for heads in (8, 32, 64)),
        _decode(16, even(16, 8192, 8), "other shapes"),
        _decode(16, even(64, 4096), "other shapes", block_size=1),
        _prefill(16, 4),
        _prefill(128, 1),
        *(
            replace(layer.latent_write(op, tokens), kind=op)
            for op in ("mla_cache_write", "rope_mla_write")
            for tokens in layer.TOKENS
        ),
    ]
