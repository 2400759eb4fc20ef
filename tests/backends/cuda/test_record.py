"""A step's later layers do the jobs that its first recorded. Without a GPU they run in the emulator."""

import random

import pytest
import torch

import opreg_reference
from backends.cuda import test_schedules
from opreg import Inputs, PagedBatch

kernel = test_schedules.kernel
both_variants = pytest.mark.parametrize("variant", ["hopper", "latent"])
hopper = pytest.mark.parametrize("variant", ["hopper"])


def next_layer(arguments):
    keys, values = arguments["key_cache"], arguments["value_cache"]
    is_view = values.data_ptr() == keys.data_ptr()
    keys = keys.clone()
    return arguments | {"key_cache": keys, "value_cache": keys[..., : values.shape[-1]] if is_view else values}


def assert_right(kernel, arguments):
    expected = opreg_reference.paged_attention(**arguments)
    torch.testing.assert_close(kernel.run(arguments), expected, rtol=2e-3, atol=4e-3, equal_nan=True)


def mixed(kernel, **options):
    return kernel.batch((900, 1300, 70), (1, 150, 3), heads=(2, 1), padding=2, **options)


def record_of(arguments):
    (plans,) = arguments["batch"].unchecked_plans.values()
    return plans.jobs


@both_variants
def test_a_later_layer_gets_the_same_bits(kernel):
    arguments = mixed(kernel)
    first, later = kernel.run(arguments), next_layer(arguments)
    torch.testing.assert_close(kernel.run(later), first, rtol=0, atol=0)


@hopper
def test_a_later_layer_does_nothing_but_the_recorded_jobs(kernel):
    arguments = kernel.batch((100,), (3,), heads=(2, 1), return_lse=False)
    kernel.run(arguments)
    record_of(arguments)[:96] = 0  # the only job
    out = torch.zeros_like(kernel.run(arguments | {"batch": PagedBatch(**arguments["batch"].members())}))
    assert not kernel.run(next_layer(arguments) | {"out": out}).any()


CHANGES = {
    "a length": lambda batch: batch.kv_lens[1].sub_(200),
    "an impossible length": lambda batch: batch.kv_lens[0].fill_(-5),
    "the bounds": lambda batch: batch.cu_seqlens_q[2].sub_(1),
    "the padding": lambda batch: batch.cu_seqlens_q[-1].add_(1),
    "a block": lambda batch: batch.block_table[1, 3].copy_(batch.block_table[0, 0]),
    "a missing block that few tiles see": lambda batch: batch.block_table[1, 81].fill_(-1),
}


@hopper
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("is_undone", [False, True])
def test_a_batch_that_changes_between_two_layers_gets_what_a_new_one_would(change, is_undone, kernel):
    arguments = mixed(kernel)
    tensors = list(arguments["batch"].members().values())[:3]
    before = [tensor.clone() for tensor in tensors]
    steps = [lambda: CHANGES[change](arguments["batch"]), lambda: list(map(torch.Tensor.copy_, tensors, before))]
    for step, layer in zip(steps if is_undone else steps[::-1], (arguments, next_layer(arguments)), strict=True):
        step()
        result = kernel.run(layer)
    expected = kernel.run(arguments | {"batch": PagedBatch(**arguments["batch"].members())})
    torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)


@hopper
@pytest.mark.parametrize("options", [{"window": 100}, {"causal": False}], ids=str)
def test_layers_with_other_masks_have_records_of_their_own(options, kernel):
    kernel.run(arguments := mixed(kernel))
    assert_right(kernel, next_layer(arguments) | options)


@hopper
def test_each_layer_may_have_its_own_key_ranges(kernel):
    arguments, inputs = mixed(kernel), Inputs(kernel.device, torch.float16)
    ranges = inputs.integers(300, len(arguments["query"]), 2).sort().values
    assert_right(kernel, arguments | {"key_range": ranges})
    assert_right(kernel, next_layer(arguments) | {"key_range": 4 * ranges + 50})


@pytest.mark.sweep
@hopper
def test_more_jobs_than_a_record_holds(kernel):
    count = 400 if kernel.device == "cpu" else 7000
    kernel.run(arguments := kernel.batch([3] * count, heads=(2, 1)))
    assert_right(kernel, next_layer(arguments))


@pytest.mark.sweep
@both_variants
def test_random_batches_get_the_same_bits_in_a_later_layer(kernel):
    draw = random.Random(3)
    for _ in kernel.repeats(6):
        arguments = test_schedules.random_batch(draw, kernel, ["key_range", "tree_mask"])
        first = kernel.run(arguments)
        torch.testing.assert_close(kernel.run(next_layer(arguments)), first, rtol=0, atol=0)
