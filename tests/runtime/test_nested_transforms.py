"""One transform of torch's inside another gives the eager result or an error, and never a wrong number."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import functionalize, grad, jvp, vmap
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import opreg
from opreg import InvalidInputError
from support import need_values_under_jvp

GENERATOR = torch.Generator().manual_seed(0)
ROWS, TABLE, STACKED = (torch.randn(shape, generator=GENERATOR) for shape in [(6, 2, 8), (32, 8), (2, 4, 4, 2, 8)])


def rope(query):
    return opreg.rope(torch.arange(6), query, None, 8, TABLE)[0]


def packed(query, starts):
    return opreg.attention(query, query, query, cu_seqlens_q=starts, cu_seqlens_k=starts)


def gradient_of(function):
    return grad(lambda *inputs: function(*inputs).sin().sum())


def tangent_of(function):
    def run(primal, *others):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(function(forward_ad.make_dual(primal, primal.cos()), *others)).tangent

    return run


@pytest.mark.parametrize("derivative", [gradient_of, tangent_of])
def test_a_tracer_never_keeps_index_values_as_constants(derivative):
    with pytest.raises(InvalidInputError, match="values of its indices"):
        make_fx(derivative(packed))(ROWS, torch.tensor([0, 2, 6]))


def test_a_gradient_is_traced_with_symbolic_sizes(either_call_path):
    gradient = gradient_of(lambda query: opreg.attention(query, query, query))
    assert_close(make_fx(gradient, tracing_mode="symbolic")(ROWS)(ROWS * 2), gradient(ROWS * 2))


def test_a_recorded_graph_never_drops_a_tangent():
    graph = make_fx(rope)(ROWS)
    for differentiate in (lambda: jvp(graph, (ROWS,), (ROWS,)), lambda: tangent_of(graph)(ROWS)):
        with pytest.raises(InvalidInputError, match="forward-mode AD cannot see"):
            differentiate()


def test_forward_mode_sees_through_vmap():
    assert_close(tangent_of(vmap(rope))(ROWS[None])[0], rope(ROWS.cos()))


def swap(cache):
    opreg.kv_cache_write(cache[1, 0], cache[0, 0], cache[0], cache[1], torch.tensor([1, 2, 3, 14]))


def triple(cache):
    rows = cache[0, 0] * 3
    opreg.kv_cache_write(rows, rows * 2, cache[0], cache[1], torch.tensor([1, 2, 3, 14]))


def shift(cache):
    opreg.kv_cache_write(ROWS[:1], ROWS[1:2], cache[0, :3], cache[0, 1:], torch.tensor([4]))


def under_jvp(step):
    need_values_under_jvp()
    return lambda cache: jvp(step, (cache,), (cache,))[0]


@pytest.mark.parametrize("write", [swap, triple, shift])
@pytest.mark.parametrize(
    "transform",
    [
        pytest.param(lambda step: torch.compile(step, fullgraph=True, backend="aot_eager"), id="compiled"),
        pytest.param(functionalize, id="functionalize"),
        pytest.param(under_jvp, id="jvp"),
    ],
)
def test_rows_that_come_from_the_caches_are_read_before_either_is_written(write, transform):
    def step(cache):
        write(cache := cache * 1)
        return cache

    torch.compiler.reset()
    assert_close(transform(step)(STACKED), step(STACKED), rtol=0, atol=0)


def test_inductor_does_not_compute_rows_from_a_cache_that_it_has_written():
    actual, expected = STACKED.clone(), STACKED.clone()
    torch.compile(triple, fullgraph=True)(actual)
    triple(expected)
    assert_close(actual, expected, rtol=0, atol=0)


def test_a_query_that_is_overwritten_still_gets_its_gradient():
    def gradient(overwrite):
        leaf = ROWS.clone().requires_grad_()
        query = leaf * 1
        opreg.attention(query, query * 2, query * 3, out=query if overwrite else None).sum().backward()
        return leaf.grad

    assert_close(gradient(overwrite=True), gradient(overwrite=False))


def test_options_mean_the_same_when_a_gradient_is_wanted():
    query = ROWS.clone().requires_grad_()
    for name, value in (("window", True), ("causal", 1)):
        with pytest.raises(InvalidInputError, match=f"{name} is {value}"):
            opreg.attention(query, query, query, **{"causal": True, name: value})
    endless = opreg.attention(query, query, query, causal=True, window=2**70)
    assert_close(endless, opreg.attention(query, query, query, causal=True))


def test_vmap_writes_nothing_if_a_later_element_is_refused():
    def write(cache, slots):
        opreg.kv_cache_write(ROWS[:1], ROWS[1:2], cache[0], cache[1], slots)
        return slots

    caches = torch.zeros(2, *STACKED.shape)
    with pytest.raises(InvalidInputError, match="slot_mapping holds 16"):
        vmap(write)(caches, torch.tensor([[0], [16]]))
    assert not caches.any()


@pytest.mark.parametrize("way", ["vmap and backward", "grad"])
def test_a_norm_that_overwrites_its_input_is_differentiated_under_a_transform(way):
    def norm(x):
        return opreg.rms_norm(x := x * 1, TABLE[0], out=x)

    leaf = ROWS.clone().requires_grad_()
    (expected,) = torch.autograd.grad(torch.rms_norm(leaf, [8], TABLE[0], 1e-6).sin().sum(), leaf)
    actual = gradient_of(norm)(ROWS) if way == "grad" else torch.autograd.grad(vmap(norm)(leaf).sin().sum(), leaf)[0]
    assert_close(actual, expected)
