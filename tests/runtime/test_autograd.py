"""Gradients equal those that torch derives from the references; where there is none, the call is refused."""

import pytest
import torch

import opreg_reference
from opreg import InvalidInputError, RotaryEmbedding, registry
from opreg.core.call import as_tuple
from opreg.runtime.dispatch.state import state
from opreg_torch import softmax
from support import case_arguments

SPECS = state.catalog.specs()
CALLS = [
    *(("rope", case) for case in ("plain", "partial GPT-J", "no key", "batch of sequences", "zero tokens")),
    *(("mrope", case) for case in ("plain", "interleaved GPT-J", "three text tokens")),
    *(
        ("attention", case)
        for case in (
            "plain",
            "decode",
            "causal",
            "cap",
            "window",
            "sinks",
            "batch of sequences",
            "packed",
            "narrower values",
            "chunks",
            "NaN between ranges",
            "ALiBi on both sides, after the cap",
        )
    ),
    *(
        (op, case)
        for op in ("rms_norm", "add_rms_norm")
        for case in ("plain", "Gemma's offset", "float32 weights, large eps", "heads before tokens", "zero tokens")
    ),
    *(("act_and_mul", case) for case in ("silu", "gelu", "gelu_tanh", "transposed tokens")),
]


def gradients_of(function, arguments, names):
    leaves = {name: arguments[name].clone().requires_grad_() for name in names if arguments[name] is not None}
    results = function(**arguments | leaves)
    torch.manual_seed(1)
    results = [x for x in as_tuple(results) if x is not None]
    return torch.autograd.grad(results, list(leaves.values()), [torch.randn_like(x) for x in results])


@pytest.mark.parametrize(("op", "case"), CALLS)
def test_gradients_equal_the_references(op, case, device, monkeypatch):
    monkeypatch.setattr(softmax, "ELEMENTS_AT_ONCE", 2000)  # so that small cases span several tiles
    arguments, names = case_arguments(op, case, device), SPECS[op].gradient.of
    expected = gradients_of(getattr(opreg_reference, op), arguments, names)
    torch.testing.assert_close(gradients_of(registry.get(op), arguments, names), expected, rtol=1e-3, atol=1e-4)


def test_rows_without_keys_have_no_gradient(device):
    found = gradients_of(
        registry.get("attention"),
        case_arguments("attention", "more queries than keys", device) | {"return_lse": False},
        ["query", "key"],
    )
    assert all(gradient.isfinite().all() for gradient in found)
    assert not found[0][:3].any()


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_gradients_flow_through_a_rotation_in_place(compiled, device):
    layer, positions = RotaryEmbedding(64, 64, 32, 10000).to(device), torch.arange(5, device=device)

    def loss(x, rotate):
        query, key = rotate(positions, x * 2, x * 3)
        return registry.get("attention")(query, key, x, causal=True).square().sum()

    x = torch.randn(5, 2, 64, device=device, requires_grad=True)
    ours = (torch.compile(loss, fullgraph=True) if compiled else loss)(x, layer.forward_cuda)
    expected = loss(x, lambda *rows: opreg_reference.rope(*rows, 64, layer.cos_sin_cache))
    torch.testing.assert_close(torch.autograd.grad(ours, x), torch.autograd.grad(expected, x), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("op", "name"),
    [
        ("rope", "cos_sin_cache"),
        ("kv_cache_write", "key"),
        ("rope_kv_write", "value"),
        ("paged_attention", "query"),
        ("merge_attention", "lse_a"),
        ("kv_cache_read", "key_cache"),
        ("rope_mla_write", "latent"),
    ],
)
def test_an_input_whose_gradient_does_not_exist_is_refused(op, name):
    arguments = case_arguments(op)
    arguments[name] = arguments[name].clone().requires_grad_()
    with torch.no_grad():
        registry.get(op)(**arguments)
    with pytest.raises(InvalidInputError, match=f"{name} requires a gradient"):
        registry.get(op)(**arguments)


def test_a_second_derivative_is_refused():
    x = torch.randn(3, 1, 8, requires_grad=True)
    (gradient,) = torch.autograd.grad(registry.get("attention")(x, x, x).sum(), x, create_graph=True)
    with pytest.raises(InvalidInputError, match="its gradient has no gradient"):
        gradient.sum().backward()


@pytest.mark.parametrize(
    ("op", "case", "written"),
    [("rope", "in place", "key"), ("kv_cache_write", "plain", "value_cache"), ("attention", "views and out", "out")],
)
def test_autograd_notices_a_write(op, case, written, device):
    arguments, weight = case_arguments(op, case, device), torch.ones((), device=device, requires_grad=True)
    for _ in range(2):  # the first call, and a remembered one
        product = (arguments[written] * weight).sum()
        registry.get(op)(**arguments)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            product.backward()


def test_attentions_backward_pass_does_not_run_the_forward_pass_again(scratch_registry):
    calls = []

    @scratch_registry.implement("attention", backend="counting", devices=["cpu"], dtypes=[torch.float32])
    def counting(query, key, value, *, causal=False, return_lse=False):
        calls.append(return_lse)
        return tuple(map(torch.clone, opreg_reference.attention(query, key, value, causal=causal, return_lse=True)))

    query = torch.randn(5, 2, 8, requires_grad=True)
    output = scratch_registry.get("attention", backend="counting")(query, query, query, causal=True)
    output *= 2  # which must not reach the kept result
    expected = 2 * opreg_reference.attention(query, query, query, causal=True)
    torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), query) for each in (output, expected)))
    assert calls == [True]


def test_a_backend_without_an_lse_still_serves_a_query_that_requires_a_gradient(scratch_registry):
    @scratch_registry.implement("attention", backend="plain", devices=["cpu"], dtypes=[torch.float32])
    def plain(query, key, value, *, causal=False):
        return opreg_reference.attention(query, key, value, causal=causal)

    query = torch.randn(5, 2, 8, requires_grad=True)
    output = scratch_registry.get("attention", backend="plain")(query, query, query)
    torch.testing.assert_close(output, opreg_reference.attention(query, query, query))
