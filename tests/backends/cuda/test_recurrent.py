"""The chunked delta rule in the emulator: on GPUs with room for one, two and three stages, and on random batches."""

import random
from dataclasses import replace

import pytest
import torch

from backends.cuda import emulated
from opreg import Inputs
from opreg.core import machine
from opreg.ops.recurrent.cases import conv, delta_rule
from opreg.ops.recurrent.cases.batches import Step
from opreg.runtime.dispatch.state import state

pytestmark = pytest.mark.sweep


def drawn(seed, count):
    dice = random.Random(seed)
    lengths = [dice.choice([0, 1, 1, 2, 8, 9, 17, 63, 64, 65, 129, dice.randrange(300)]) for _ in range(count)]
    slots = [slot if dice.random() < 0.85 else -1 for slot in dice.sample(range(count), count)]
    tokens = dice.sample(range(sum(lengths)), min(sum(lengths), 12))
    saves = dict(zip(tokens, range(count, count + 12), strict=False)) if seed % 2 else None
    fresh = [number for number, slot in enumerate(slots) if slot >= 0 and dice.random() < 0.3]
    return Step(lengths, slots, fresh, saves, padding=dice.choice([0, 70]), spare_slots=12)


def check(op, arguments, variant="general"):
    emulated.check(op, state.catalog.spec(op).bind(**arguments), variant)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("gates_channels", [False, True])
@pytest.mark.parametrize("gpu", ["rtx4090", "a100", "h100"])
def test_a_random_batch_agrees_with_the_reference(gpu, gates_channels, seed, monkeypatch):
    variant = "hopper" if gpu == "h100" else "general"
    monkeypatch.setitem(emulated.GPUS, variant, replace(machine.KNOWN_GPUS[gpu], processors=3))
    inputs, step = Inputs("cpu", torch.bfloat16), drawn(seed, 1 + seed)
    check("gated_delta_rule", delta_rule.call(inputs, step, sizes=(128, 96), gates_channels=gates_channels), variant)


@pytest.mark.parametrize("count", [33, 1100])
def test_a_chunk_or_a_tile_finds_its_sequence_among_many(count):
    step = drawn(1, count)
    step = replace(
        step, lengths=[length if number % 40 == 0 else length % 3 for number, length in enumerate(step.lengths)]
    )
    check("causal_conv1d", conv.call(Inputs("cpu", torch.bfloat16), step))
    check("gated_delta_rule", delta_rule.call(Inputs("cpu", torch.bfloat16), step, heads=(1, 1)))
