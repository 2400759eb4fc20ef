"""Attention's backward pass, beyond the parity matrix."""

import random
from importlib import import_module
from itertools import pairwise

import pytest
import torch

import opreg
import opreg_reference
from opreg import Inputs, registry
from opreg.ops.attention.cases import backward, dense
from opreg.runtime.dispatch import verification
from opreg_triton import attention_backward, backward_tiling
from opreg_triton.backward_tiling import BackwardTiling
from support import case_arguments, implementations

FLOAT32 = torch.finfo(torch.float32)
SMALL = {"heads": (1, 1), "sizes": (16, 16)}
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's NumPy reports each overflow
everywhere = pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.interpreter), pytest.param("cuda", marks=pytest.mark.gpu)]
)


def with_gradients(forward, inputs):
    return implementations("attention_backward")["triton"].spec.bind(
        **backward.with_gradients(lambda _: forward, inputs)
    )


def check(arguments):
    """Raises unless the gradients are the reference's, and nothing else was written. The indices are not checked."""
    verification.bounded(implementations("attention_backward")["triton"], arguments)


def random_call(draw, inputs):
    q_lens = draw.choices([0, 1, 15, 32, 49], k=draw.randint(1, 2))
    kv_lens = draw.choices([0, 1, 31, 32, 65], k=len(q_lens))
    options = draw.choice([{}, {"causal": True}, {"causal": True, "window": draw.randint(1, 60)}]) | {
        "heads": draw.choice([(1, 1), (2, 2), (3, 1)]),
        "sizes": draw.choice([(16, 16), (40, 24)]),
        "soft_cap": draw.choice([None, 2.0]),
        "sinks": draw.random() < 0.5,
    }
    if draw.random() < 0.5:
        forward = dense.packed(inputs, q_lens, kv_lens, padding=draw.choice([0, 3]), **options)
    else:
        forward = dense.call(inputs, q_lens[0], kv_lens[0], batch=[len(q_lens)], **options)
    if draw.random() < 0.5:
        forward["key_range"] = inputs.integers(150, *forward["query"].shape[:-2], 2).sort().values - 40
    if draw.random() < 0.5:
        forward["alibi_slopes"] = dense.slopes(inputs, options["heads"][0])
    return with_gradients(forward, inputs)


@everywhere
@pytest.mark.parametrize("has_two_passes", [False, True], ids=["one pass", "two passes"])
def test_random_calls_in_small_tiles_and_parts(has_two_passes, device, monkeypatch):
    monkeypatch.setattr(backward_tiling, "choose", lambda *_: BackwardTiling(32, 16, 4, 1, has_two_passes))
    monkeypatch.setattr(attention_backward, "FEWEST_ROWS", 16)
    draw, inputs = random.Random(has_two_passes), Inputs(device, torch.float16)
    for _ in range(3 if device == "cpu" else 12):
        check(random_call(draw, inputs))


@everywhere
def test_autograd_gives_the_gradients_of_float64(device):
    def gradients(attend, dtype):
        leaves = {name: arguments[name].to(dtype).requires_grad_() for name in ("query", "key", "value", "sinks")}
        out, lse = attend(**arguments | leaves)
        return [x.double() for x in torch.autograd.grad(out.sin().sum() + lse.cos().sum(), list(leaves.values()))]

    arguments = case_arguments("attention", "sinks", device)
    expected = gradients(opreg_reference.attention, torch.float64)
    with registry.use(prefer=["triton"]):
        assert (
            opreg.attention_backward.explain(**case_arguments("attention_backward", "sinks", device)).backend
            == "triton"
        )
        torch.testing.assert_close(gradients(opreg.attention, torch.float32), expected, rtol=1e-4, atol=1e-5)


@everywhere
@pytest.mark.parametrize("name", ["cu_seqlens_q", "cu_seqlens_k"])
@pytest.mark.parametrize("bounds", [[0, 4, 3], [0, 2, 2**40], [-(2**31), 2, 5], [3, 2, 5]], ids=str)
def test_bad_bounds_give_nan_and_write_nothing_else(name, bounds, device):
    inputs = Inputs(device, torch.float16)
    forward = dense.packed(inputs, [2, 3], [4, 6], sinks=True, **SMALL) | {"key_range": inputs.integers(6, 5, 2)}
    check(with_gradients(forward, inputs) | {name: inputs.indices(bounds)})


@everywhere
@pytest.mark.parametrize(
    "options",
    [{"soft_cap": 1000.0}, {"soft_cap": FLOAT32.max}, {"scale": 0.0}, {"scale": 1e-44}, {"scale": -20.0, "std": 0.01}],
    ids=str,
)
def test_an_extreme_option_gives_the_references_gradients(options, device):
    inputs = Inputs(device, torch.float32)
    check(with_gradients(dense.call(inputs, causal=True, return_lse=True, **SMALL, **options), inputs))


@everywhere
def test_ranges_are_found_beyond_the_first_step_of_the_scan(device):
    inputs = Inputs(device, torch.float16)
    key_range = inputs.indices([(0, 3 * (1000 <= at < 1090)) for at in range(1100)])
    check(with_gradients(dense.call(inputs, 1100, 3, **SMALL) | {"key_range": key_range}, inputs))


@everywhere
def test_an_invariant_sequence_has_the_same_bits_alone(device, monkeypatch):
    monkeypatch.setattr(attention_backward, "FEWEST_ROWS", 16)  # so that any other call would be split
    inputs = Inputs(device, torch.float32)
    arguments = with_gradients(dense.packed(inputs, [5, 130], [5, 130], batch_invariant=True, **SMALL), inputs)
    differentiate = registry.get("attention_backward", backend="triton")
    together = differentiate(**arguments)[:3]
    for start, stop in pairwise(arguments["cu_seqlens_q"].tolist()):
        own = [x[start:stop] for x in list(arguments.values())[:7]]
        alone = differentiate(*own, batch_invariant=True)[:3]
        torch.testing.assert_close(alone, tuple(x[start:stop] for x in together), rtol=0, atol=0)


@pytest.mark.interpreter
@pytest.mark.parametrize(("mask", "tiles"), [("causal", 10), ("window", 7), ("chunks", 4)])
def test_tiles_outside_the_mask_are_not_multiplied(mask, tiles, monkeypatch):
    """Of 4 by 4 tiles. Each takes three products for dQ, and four for dK and dV."""
    builder = import_module("triton.runtime.interpreter").InterpreterBuilder
    multiply, products = builder.create_dot, []
    monkeypatch.setattr(builder, "create_dot", lambda *operands: products.append(1) or multiply(*operands))
    monkeypatch.setattr(backward_tiling, "choose", lambda *_: BackwardTiling(16, 16, 4, 1))
    inputs = Inputs("cpu", torch.float16)
    chunks = inputs.indices([(at // 16 * 16, at + 1) for at in range(64)])
    options = {"causal": {}, "window": {"window": 17}, "chunks": {"key_range": chunks}}[mask]
    check(with_gradients(dense.call(inputs, 64, 64, causal=True, **SMALL, **options), inputs))
    assert len(products) == 7 * tiles
