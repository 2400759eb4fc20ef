"""Hopper's backward pass on random batches, emulated and on a GPU."""

import random

import pytest
import torch

from backends.cuda import emulated
from opreg import Inputs, registry
from opreg.ops.attention.cases import backward, dense
from opreg.runtime.dispatch import verification
from opreg_cuda import attention_backward
from support import implementations

everywhere = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
CUDA = implementations("attention_backward")["cuda"]


def with_gradients(forward, inputs):
    if inputs.device.type == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    return CUDA.spec.bind(**backward.with_gradients(lambda _: forward, inputs))


def check(arguments):
    """Raises unless the gradients are the reference's, and nothing else was written. The indices are not checked."""
    if arguments["query"].is_cuda:
        verification.bounded(CUDA, arguments)
    else:
        emulated.check("attention_backward", arguments, "hopper")


@everywhere
def test_random_packed_batches(device):
    draw, inputs = random.Random(0), Inputs(device, torch.bfloat16)
    for _ in range(30 if device == "cuda" else 2):
        count = draw.choice([1, 3, 70] if device == "cuda" else [3])
        q_lens, kv_lens = ([*draw.choices([0, 1, 63, 64, 129, 300], k=count), 2] for _ in range(2))
        mask = draw.choice([{}, {"causal": True}, {"causal": True, "window": draw.randint(1, 200)}])
        options = {"heads": draw.choice([(1, 1), (6, 2), (7, 1)]), "sinks": draw.random() < 0.5, **mask}
        check(with_gradients(dense.packed(inputs, q_lens, kv_lens, padding=draw.choice([0, 3]), **options), inputs))


@everywhere
def test_several_jobs_share_a_tile_of_keys(device, monkeypatch):
    monkeypatch.setattr(attention_backward, "FEWEST_ROWS", 200)
    inputs = Inputs(device, torch.bfloat16)
    check(with_gradients(dense.call(inputs, 130, 200, heads=(5, 1), causal=True), inputs))


@everywhere
@pytest.mark.parametrize("name", ["cu_seqlens_q", "cu_seqlens_k"])
@pytest.mark.parametrize("bounds", [[0, 4, 3], [0, 2, 2**40], [-(2**31), 2, 5], [3, 2, 5]], ids=str)
def test_bad_bounds_give_nan_and_write_nothing_else(name, bounds, device):
    inputs = Inputs(device, torch.bfloat16)
    check(with_gradients(dense.packed(inputs, [2, 3], [4, 6], sinks=True), inputs) | {name: inputs.indices(bounds)})


@everywhere
def test_a_neighbours_nan_stays_in_its_own_sequence(device):
    inputs = Inputs(device, torch.bfloat16)
    arguments = with_gradients(dense.packed(inputs, [5, 9], [7, 9], heads=(1, 1)), inputs)
    for name, first in (("query", 5), ("grad_output", 5), ("key", 7), ("value", 7)):
        arguments[name][first:] = torch.nan
    run = emulated.bind("attention_backward", arguments, "hopper") if device == "cpu" else None
    grad_query, grad_key, grad_value, _ = (run or registry.get("attention_backward", backend="cuda"))(**arguments)
    assert all(rows.isfinite().all() for rows in (grad_query[:5], grad_key[:7], grad_value[:7]))


@pytest.mark.gpu
def test_every_run_has_the_same_bits():
    inputs = Inputs("cuda", torch.bfloat16)
    arguments = with_gradients(dense.call(inputs, 3000, 3000, heads=(8, 2), causal=True), inputs)
    first, *others = (registry.get("attention_backward", backend="cuda")(**arguments)[:3] for _ in range(5))
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)
