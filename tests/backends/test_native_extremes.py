"""`cuda` and `cpp` attention on options and inputs at the ends of what is valid."""

import math

import pytest
import torch

from opreg import Inputs, NoBackendError, PagedBatch, registry
from opreg.ops.attention.cases import dense, paged

LARGEST, TINY = torch.finfo(torch.float32).max, torch.finfo(torch.float32).tiny
KERNELS = pytest.mark.parametrize(
    ("backend", "device", "dtype", "queries"),
    [
        pytest.param("cpp", "cpu", torch.float32, 3, id="cpp/decode"),
        pytest.param("cpp", "cpu", torch.float32, 90, id="cpp/prefill"),
        pytest.param("cuda", "cuda", torch.float16, 3, id="cuda/decode", marks=pytest.mark.gpu),
        pytest.param("cuda", "cuda", torch.float16, 140, id="cuda/hopper", marks=pytest.mark.gpu),
    ],
)


def small_integers(inputs, queries, **options):
    """Every q.k is exact, so that no scale magnifies a rounding."""
    arguments = dense.call(inputs, queries, 300, causal=True, return_lse=True, **options)
    return arguments | {name: arguments[name].mul(2).round() for name in ("query", "key")}


@KERNELS
@pytest.mark.parametrize("soft_cap", [None, TINY, 1e-20, 0.01, 1e18, LARGEST])
@pytest.mark.parametrize("scale", [TINY, 1e-20, None, 1e12, 1e30])
def test_any_scale_with_any_cap_gives_the_result_of_the_formula(backend, device, dtype, queries, scale, soft_cap):
    arguments = small_integers(Inputs(device, dtype), queries, scale=scale, soft_cap=soft_cap)
    out, lse = registry.get("attention", backend=backend)(**arguments)

    key, value = (arguments[name].double().repeat_interleave(2, dim=1) for name in ("key", "value"))
    scores = torch.einsum("qhd,khd->qhk", arguments["query"].double(), key) * (scale or 128**-0.5)
    scores = soft_cap * torch.tanh(scores / soft_cap) if soft_cap else scores
    is_future = torch.ones(queries, 300, dtype=torch.bool, device=device).triu(301 - queries)
    scores = scores.masked_fill(is_future[:, None], -math.inf)
    expected, eps = torch.einsum("qhk,khd->qhd", scores.softmax(-1), value), max(torch.finfo(dtype).eps, 5e-5)
    assert ((out - expected).abs() <= 2 * eps * expected.abs().amax(-1, keepdim=True)).all()
    torch.testing.assert_close(lse.double(), scores.logsumexp(-1), rtol=1e-5, atol=eps)


@KERNELS
@pytest.mark.parametrize("soft_cap", [65.0, 129.0, 1000.0, 1e4])
@pytest.mark.parametrize("fraction", [0.05, 0.15, 0.39, 0.6])
def test_close_scores_under_a_large_cap_keep_their_weights(backend, device, dtype, queries, soft_cap, fraction):
    arguments = small_integers(Inputs(device, dtype), queries, scale=2**-6, soft_cap=soft_cap)
    arguments["query"][..., 0], arguments["key"][..., 0] = 64, min(round(fraction * soft_cap), 150)
    registry.get("attention").check(**arguments, backend=backend)


@KERNELS
def test_a_scale_that_would_overflow_the_scores_is_declined(backend, device, dtype, queries):
    arguments = small_integers(Inputs(device, dtype), queries, scale=1e38)
    with pytest.raises(NoBackendError, match=r"beyond 2\*\*100"):
        registry.get("attention", backend=backend)(**arguments)


@KERNELS
@pytest.mark.parametrize("keys", [1, 200], ids=["rows without keys", "rows with keys"])
@pytest.mark.parametrize("sink", [-math.inf, -LARGEST, -1e4, 1e4, 1e30, LARGEST, math.inf])
def test_a_far_sink_takes_all_of_the_weight_or_none(backend, device, dtype, queries, sink, keys):
    arguments = dense.call(Inputs(device, dtype), queries, keys, causal=True, return_lse=True)
    attention = registry.get("attention", backend=backend)
    plain, plain_lse = attention(**arguments)
    out, lse = attention(**arguments | {"sinks": torch.full((4,), sink, device=device)})
    assert torch.equal(out, plain if sink < 0 else torch.zeros_like(plain))
    torch.testing.assert_close(lse, plain_lse.clamp(min=sink), rtol=1e-6, atol=1e-6)


@KERNELS
@pytest.mark.parametrize("window", [2**30 + 1, 2**31, 2**63 - 1, 10**30])
def test_a_huge_window_hides_nothing(backend, device, dtype, queries, window):
    arguments = paged.call(Inputs(device, dtype), (150, 2), (queries, 3), hints=True)
    attention = registry.get("paged_attention", backend=backend)
    assert torch.equal(attention(**arguments, window=window), attention(**arguments))


@pytest.mark.parametrize(("sequences", "keys"), [(1, 2**17), (64, 2**17), (1, 2**22)])
def test_the_mean_of_a_long_run_of_equal_values_is_that_value(sequences, keys):
    """Every entry of the table names the same block. The first key is heavier, so that the weights are not 1."""
    values = torch.linspace(0.1, 1.9, 16).expand(2, 256, 1, 16).contiguous()
    key_cache, table = torch.zeros_like(values), torch.zeros(sequences, keys // 256, dtype=torch.int32)
    key_cache[1, 0, 0, 0], table[:, 0] = 0.3, 1
    batch, query = PagedBatch(table, torch.full((sequences,), keys)), torch.ones(sequences, 1, 16)
    out, lse = registry.get("paged_attention", backend="cpp")(query, key_cache, values, batch, return_lse=True)
    torch.testing.assert_close(out, values[0, 0].expand_as(out), rtol=5e-5, atol=0)
    torch.testing.assert_close(lse, torch.full_like(lse, math.log(keys)), rtol=0, atol=5e-5)
