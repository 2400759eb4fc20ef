"""Options at the ends of their ranges, drawn together: each backend equals the reference, or declines."""

import random
import sys

import pytest
import torch

from opreg import Inputs, InvalidInputError, PagedBatch, registry
from opreg.ops.attention.cases import dense, paged
from opreg.ops.kv_cache.cases import rope_write
from support import only, targets

FLOAT32 = torch.finfo(torch.float32)
EXTREMES = {
    "soft_cap": [None, 0, FLOAT32.tiny, 1e-20, 1e-3, 7, 1e4, 1e20, FLOAT32.max],
    "scale": [None, 0, 1e-60, FLOAT32.tiny, 1e-20, -0.1, 1],
    "window": [None, 1, 2**31 - 1, 2**31, 2**32 + 1, sys.maxsize, 10**30],
}
SINKS = [-torch.inf, -1e30, 0.0, 80.0, 1e30]
HINTS = [None, 0, 1, 2**31, 10**30]


def check(op, backend, arguments):
    """Returns whether the backend took the call."""
    operator = registry.get(op, backend=backend)
    if operator.explain(**arguments).backend is None:
        return False
    operator.check(**arguments)
    return True


def skip_if_absent(op, backend, device):
    with only(backend):
        registry.get(op, device=device, dtype=torch.float16)


def draws(backend, device):
    if backend == "flashinfer":  # it declines most of them
        return 160
    return 6 if (backend, device) == ("triton", "cpu") else 40  # the interpreter is slow


def draw_scoring(draw, inputs):
    sinks = inputs.tensor(draw.choices(SINKS, k=4), torch.float32) if draw.random() < 0.3 else None
    return {name: draw.choice(values) for name, values in EXTREMES.items()} | {"sinks": sinks, "causal": True}


@pytest.mark.parametrize(("backend", "device"), targets("attention", interpreter=True, option="soft_cap"))
def test_attention(backend, device):
    skip_if_absent("attention", backend, device)
    draw, inputs, taken = random.Random(0), Inputs(device, torch.float16), 0
    for _ in range(draws(backend, device)):
        arguments = dense.call(inputs, draw.choice([1, 3, 40]), draw.choice([2, 70]), return_lse=True)
        hints = {"max_q_len": draw.choice(HINTS), "max_kv_len": draw.choice(HINTS)}
        taken += check("attention", backend, arguments | draw_scoring(draw, inputs) | hints)
    assert taken >= 3


@pytest.mark.parametrize(("backend", "device"), targets("paged_attention", interpreter=True))
def test_paged_attention(backend, device):
    skip_if_absent("paged_attention", backend, device)
    draw, inputs, taken = random.Random(1), Inputs(device, torch.float16), 0
    for _ in range(draws(backend, device)):
        arguments = paged.call(inputs, (37, 2, 70), draw.choice([None, (1, 3, 1), (30, 3, 1)]), return_lse=True)
        batch = arguments["batch"].members() | {"max_q_len": draw.choice(HINTS), "max_kv_len": draw.choice(HINTS)}
        taken += check(
            "paged_attention", backend, arguments | draw_scoring(draw, inputs) | {"batch": PagedBatch(**batch)}
        )
    assert taken >= 3


@pytest.mark.parametrize(("backend", "device"), targets("rope_kv_write"))
@pytest.mark.parametrize("eps", [0, 1e-60, 1e30, FLOAT32.max])
@pytest.mark.parametrize("scale", [FLOAT32.tiny, 3, FLOAT32.max])
def test_rope_kv_write(backend, device, eps, scale):
    skip_if_absent("rope_kv_write", backend, device)
    options = {"norms": ["q_norm"], "cache_dtype": torch.float8_e4m3fn, "k_scale": scale, "v_scale": scale, "eps": eps}
    assert check("rope_kv_write", backend, rope_write.call(Inputs(device, torch.float16), **options))


@pytest.mark.parametrize("window", EXTREMES["window"])
def test_no_window_switches_the_check_of_blocks_off(window):
    cache, batch = torch.ones(2, 4, 1, 8), PagedBatch(torch.tensor([[2]]), torch.tensor([1]), torch.tensor([0, 3]))
    with pytest.raises(InvalidInputError, match="block_table holds 2"):
        registry.get("paged_attention")(torch.ones(3, 1, 8), cache, cache, batch, window=window)


@pytest.mark.parametrize(("backend", "device"), targets("attention"))
@pytest.mark.parametrize("queries", [1, 5])
def test_the_mean_of_many_equal_values_is_that_value(backend, device, queries):
    query, value = torch.zeros(queries, 1, 20, device=device), torch.full((2**18, 1, 20), 0.7, device=device)
    with only(backend):
        torch.testing.assert_close(registry.get("attention")(query, value, value), value[:queries], rtol=1e-4, atol=0)
