"""A compiled function that is handed views of a pool writes what the eager one writes, wherever they lie."""

import logging

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import opreg
from opreg.runtime.torch_ops import graph_inputs

LAYERS = 12  # more than torch would compile a function for
FLOAT8 = torch.float8_e4m3fn
INDUCTOR = pytest.param("inductor", marks=pytest.mark.sweep)


def write(rows, slots, keys, values):
    opreg.kv_cache_write(rows, rows * 2, keys, values, slots)


def write_then_read(rows, slots, cache, values):
    before = values.sum()
    opreg.mla_cache_write(rows[:, 0], rows[:, 1], cache, slots)
    return values + 1, before


def write_the_part(rows, slots, layer, keys):
    opreg.kv_cache_write(rows, rows, keys, keys, slots)
    return layer * 2, keys[1:]


def compare_with_a_copy(rows, slots, cache):
    before = cache.clone()
    opreg.mla_cache_write(rows[:, 0], rows[:, 1], cache, slots)
    return cache - before


def rotate(rows, slots, query, key):
    opreg.rope(slots, query, key, 8, torch.arange(128.0, device=rows.device).view(16, 8) % 3, inplace=True)
    return query + 1


def add(rows, slots, x, residual):
    opreg.add_rms_norm(x, residual, rows[0, 0], inplace=True)


def write_by_torch_ops(rows, slots, keys, values):
    torch.ops.opreg.kv_cache_write(None, rows, rows * 2, keys, values, slots, "NHD")


# The function, the shape of a layer, and the views of one that the function gets.
STEPS = {
    "interleaved caches": (write, (5, 2, 4, 2, 8), lambda layer: layer.unbind(1)),
    "caches side by side in a head": (write, (5, 4, 2, 16), lambda layer: layer.split(8, dim=-1)),
    "caches viewed as float8": (write, (5, 2, 4, 2, 2), lambda layer: layer.view(FLOAT8).unbind(1)),
    "torch.ops": (write_by_torch_ops, (5, 2, 4, 2, 8), lambda layer: layer.unbind(1)),
    "a cache and its values": (write_then_read, (5, 4, 16), lambda layer: (layer, layer[..., :8])),
    "a cache and its rotary keys": (write_then_read, (5, 4, 16), lambda layer: (layer, layer[:, :, None, 8:])),
    "a layer and its keys": (write_the_part, (5, 2, 4, 2, 8), lambda layer: (layer, layer[:, 1])),
    "a copy from before": (compare_with_a_copy, (5, 4, 16), lambda layer: (layer,)),
    "rope in place": (rotate, (3, 5, 8), lambda layer: layer.split([3, 2], dim=1)),
    "norm in place": (add, (3, 2, 8), lambda layer: layer.unbind(1)),
}


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    graph_inputs._say_uncompiled.cache_clear()


def assert_as_eager(compiled, step, views_of, pool):
    """`views_of` a copy of the pool are the step's further arguments."""
    twin, rows = pool.clone(), torch.randn(3, 2, 8, device=pool.device)
    slots = torch.tensor([1, 7, 13], device=pool.device)
    torch.testing.assert_close(compiled(rows, slots, *views_of(pool)), step(rows, slots, *views_of(twin)))
    assert torch.equal(pool.view(torch.int32), twin.view(torch.int32))


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.sweep)])
@pytest.mark.parametrize("backend", ["aot_eager", INDUCTOR])
@pytest.mark.parametrize("name", STEPS)
def test_one_graph_serves_every_layer_of_a_pool(name, backend, dynamic, device, caplog):
    step, shape, views_of = STEPS[name]
    compiled = torch.compile(step, backend=backend, dynamic=dynamic, fullgraph=True)
    pool = torch.randn(LAYERS, *shape, device=device)
    for layer in (2, 0, *range(LAYERS)):
        assert_as_eager(compiled, step, lambda each, layer=layer: views_of(each[layer]), pool)
    assert "uncompiled" not in caplog.text


@pytest.mark.parametrize("backend", ["aot_eager", INDUCTOR])
@pytest.mark.parametrize("first", range(3))
def test_inputs_may_share_a_storage_in_some_calls_only(first, backend, device, caplog):
    compiled = torch.compile(write_then_read, backend=backend, fullgraph=True)
    ways = [
        lambda pool: (pool[0], pool[1, ..., :8]),
        lambda pool: (pool[1], pool[1, ..., :8]),
        lambda pool: (pool[1], pool[1, ..., 8:]),
        lambda pool: (pool[1], pool.flatten(0, 1)[7:12, :, :8]),
        lambda pool: (pool[2], pool[2].clone()[..., :8]),
    ]
    with caplog.at_level(logging.WARNING, "opreg"):
        for views_of in (ways[first], *ways):
            assert_as_eager(compiled, write_then_read, views_of, torch.randn(3, 5, 4, 16, device=device))
    assert "cache, values" in caplog.text


def test_inputs_that_overlap_in_part_are_right_and_named(device, caplog):
    compiled = torch.compile(write, backend="aot_eager", fullgraph=True)
    for start in (3, 1):
        views_of = lambda pool, start=start: (pool[start : start + 5], pool[start + 1 : start + 6])  # noqa: E731
        assert_as_eager(compiled, write, views_of, torch.randn(9, 4, 2, 8, device=device))
    assert caplog.text.count("keys, values") == 1


@pytest.mark.parametrize("backend", ["aot_eager", INDUCTOR])
def test_as_strided_counts_from_the_start_of_the_storage(backend):
    def step(rows, slots, layer):
        write(rows, slots, layer[0], layer[1])
        return layer.as_strided((4,), (1,), 648) + 1

    compiled = torch.compile(step, backend=backend, fullgraph=True)
    assert_as_eager(compiled, step, lambda pool: (pool[1],), torch.randn(3, 2, 5, 4, 2, 8))


@pytest.mark.parametrize("backend", ["aot_eager", INDUCTOR])
def test_slices_made_in_inference_mode_serve_any_token_count(backend, device):
    table = opreg.RotaryEmbedding(8, 8, 16, 10000).to(device).cos_sin_cache

    def step(positions, query, key):
        opreg.rope(positions, query, key, 8, table, inplace=True)

    compiled = torch.compile(step, backend=backend, dynamic=True, fullgraph=True)
    with torch.inference_mode():
        for tokens in (7, 9, 11):
            ours, positions = torch.randn(3, tokens, 5, 8, device=device), torch.arange(tokens, device=device)
            theirs = ours.clone()
            with torch.compiler.set_stance("default" if tokens == 7 else "fail_on_recompile"):
                compiled(positions, *ours[1 + tokens // 9].split([3, 2], dim=1))
            step(positions, *theirs[1 + tokens // 9].split([3, 2], dim=1))
            assert torch.equal(ours, theirs)


def test_gradients_flow_through_slices_that_are_rotated_in_place():
    def loss(run, weights):
        buffer = weights * 2
        result = run(torch.ones(1), torch.tensor([1, 7, 13]), buffer[1, :, :3], buffer[1, :, 3:])
        return result.square().sum() + buffer.sin().sum()

    weights = torch.randn(2, 3, 5, 8, requires_grad=True)
    ours, theirs = (
        torch.autograd.grad(loss(run, weights), weights)
        for run in (torch.compile(rotate, backend="aot_eager", fullgraph=True), rotate)
    )
    torch.testing.assert_close(ours, theirs)


@pytest.mark.sweep
def test_interleaved_caches_are_not_copied():
    compiled, pool = torch.compile(write, fullgraph=True), torch.zeros(3, 500, 2, 4, 2, 8)
    arguments = torch.randn(3, 2, 8), torch.tensor([1, 7, 13]), *pool[1].unbind(1)
    compiled(*arguments)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        compiled(*arguments)
    assert max(event.cpu_memory_usage for event in profiler.events()) < pool[1].nbytes / 10
