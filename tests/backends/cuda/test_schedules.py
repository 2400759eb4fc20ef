"""The attention kernels that take any batch, on batches that exercise their schedules. Without a GPU they run in the emulator."""

import random
from itertools import pairwise

import pytest
import torch

from backends.cuda import emulated
from opreg import Inputs, PagedBatch, registry
from opreg.core import machine
from opreg.ops.attention.cases import paged
from opreg.runtime.state import state
from support import DEVICES

OP = "paged_attention"
SMALL = {"sizes": (32, 16), "return_lse": True}
pytestmark = [pytest.mark.parametrize("device", DEVICES), pytest.mark.parametrize("variant", emulated.GPUS)]


def bound(arguments):
    return state.catalog.spec(OP).bind(**arguments)


def check(variant, arguments):
    if arguments["query"].is_cuda:
        return registry.get(OP, backend="cuda", variant=variant).check(**arguments)
    return emulated.check(OP, bound(arguments), variant)


def run(variant, arguments):
    if arguments["query"].is_cuda:
        return registry.get(OP, backend="cuda", variant=variant)(**arguments)
    function = emulated.bind(OP, bound(arguments), variant)
    with machine.imagining(emulated.GPUS[variant]):
        return function(**bound(arguments))


def random_batch(draw, inputs, **fixed):
    q_lens = draw.choices([0, 1, 2, 7, 70], k=draw.randint(1, 4))
    if draw.random() < 0.25:
        q_lens = [draw.choice([5, 16])] * len(q_lens)
    kv_lens = [draw.choice([draw.randint(0, 130), draw.randint(0, 1500)]) for _ in q_lens]
    options = draw.choice([{"causal": False}, {}, {"window": draw.randint(1, 700)}]) | {
        "heads": draw.choice([(1, 1), (4, 2), (7, 1), (20, 1)]),
        "block_size": draw.choice([1, 5, 16, 48]),
        "padding": draw.choice([0, 0, 2]),
        "sinks": draw.random() < 0.5,
        "index": draw.choice([torch.int32, torch.int64]),
        "batch_invariant": draw.random() < 0.2,
    }
    arguments = paged.call(inputs, kv_lens, q_lens, **SMALL | options | fixed)
    tokens = len(arguments["query"])
    masks = {
        "key_range": inputs.integers(max(kv_lens) + 50, tokens, 2).sort().values - 25,
        "tree_mask": inputs.integers(2, tokens, 70).bool(),
    }
    return arguments | {name: mask for name, mask in masks.items() if draw.random() < 0.3}


def test_random_ragged_batches(variant, device):
    draw, inputs = random.Random(0), Inputs(device, torch.float16)
    for _ in range(12 if device == "cpu" else 200):
        assert check(variant, random_batch(draw, inputs)) < 0.01


@pytest.mark.parametrize("sequences", [31, 32, 33, 511, 512, 1100])
def test_one_long_sequence_among_more_short_ones_than_a_warp_or_the_planner_has_threads(sequences, variant, device):
    q_lens = [at % 31 == 0 for at in range(sequences - 1)] + [2]
    kv_lens = [at % 7 for at in range(sequences - 1)] + [2000]
    inputs = Inputs(device, torch.float16)
    assert check(variant, paged.call(inputs, kv_lens, list(map(int, q_lens)), heads=(2, 1), **SMALL)) < 0.01


def test_an_invariant_sequence_has_the_same_bits_alone(variant, device):
    inputs = Inputs(device, torch.float16)
    arguments = paged.call(inputs, (3000, 40, 200), (1, 40, 3), batch_invariant=True, **SMALL)
    batch, together = arguments["batch"], run(variant, arguments)
    for i, (start, stop) in enumerate(pairwise(batch.cu_seqlens_q.tolist())):
        own = PagedBatch(batch.block_table[i, None], batch.kv_lens[i, None], batch.cu_seqlens_q[i : i + 2] - start)
        alone = run(variant, arguments | {"query": arguments["query"][start:stop], "batch": own})
        torch.testing.assert_close(alone, tuple(x[start:stop] for x in together), rtol=0, atol=0)


def test_a_block_that_one_split_misses_spoils_its_whole_sequence_and_no_other(variant, device):
    arguments = paged.call(Inputs(device, torch.float16), (3000, 900), (2, 1), heads=(2, 1), **SMALL)
    before = run(variant, arguments)[0]
    arguments["batch"].block_table[0, 100] = -1
    after = run(variant, arguments)[0]
    assert after[:2].isnan().all()
    assert torch.equal(after[2:], before[2:])
