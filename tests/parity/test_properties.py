"""Random shapes, strides and options, on every backend. Lane counts are few, since each is a build."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from opreg import Inputs, registry
from opreg.core.call import map_tensors
from opreg.ops.attention.cases import dense as attention
from opreg.ops.attention.cases import paged as paged_attention
from opreg.ops.kv_cache.cases import write as kv_cache
from opreg.ops.rope import cases as rope
from support import targets

quickly = settings(
    max_examples=20, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
)
groups = st.sampled_from([(1, 1), (4, 2), (7, 1), (36, 3)])
scoring = st.fixed_dictionaries(
    {"causal": st.just(True), "window": st.none() | st.integers(1, 150)}
    | {"soft_cap": st.floats(0.5, 60), "return_lse": st.just(True), "sinks": st.booleans()}
) | st.fixed_dictionaries({"causal": st.just(False), "soft_cap": st.just(30.0), "scale": st.floats(0.01, 0.5)})


def check(op, backend, inputs, arguments, padding):
    """Rows lie `padding` elements further apart than they need to."""

    def padded(tensor):
        wider = inputs.empty(*tensor.shape[:-1], tensor.shape[-1] + padding, dtype=tensor.dtype)
        return wider[..., : tensor.shape[-1]].copy_(tensor)

    operator, arguments = registry.get(op, backend=backend), map_tensors(padded, arguments)
    if operator.explain(**arguments).backend:
        assert operator.check(**arguments) < 0.1


@pytest.mark.parametrize(("backend", "device"), targets("rope"))
@quickly
@given(
    st.lists(st.integers(0, 9), min_size=1, max_size=2),
    groups,
    st.booleans(),
    st.booleans(),
    st.sampled_from([0, 1, 8]),
)
def test_rope(backend, device, tokens, heads, flat, inplace, padding):
    inputs = Inputs(device, torch.float16)
    check("rope", backend, inputs, rope.call(inputs, tokens, heads, 128, 64, flat=flat, inplace=inplace), padding)


@pytest.mark.parametrize(("backend", "device"), targets("kv_cache_write"))
@quickly
@given(
    st.integers(0, 20),
    st.integers(1, 5),
    st.sampled_from([4, 7, 16]),
    st.sampled_from(["NHD", "HND"]),
    st.sampled_from([0, 1, 8]),
)
def test_kv_cache_write(backend, device, tokens, heads, block_size, layout, padding):
    inputs = Inputs(device, torch.float16)
    arguments = kv_cache.call(inputs, tokens, heads, block_size=block_size, layout=layout)
    arguments["slot_mapping"][::3] = -1
    check("kv_cache_write", backend, inputs, arguments, padding)


@pytest.mark.parametrize(
    ("backend", "device"), [each for each in targets("attention") if each.values[0] != "flashinfer"]
)
@quickly
@given(st.integers(1, 4) | st.integers(0, 200), st.integers(0, 400), groups, scoring, st.sampled_from([0, 8]))
def test_attention(backend, device, queries, keys, heads, options, padding):
    inputs = Inputs(device, torch.float16)
    check("attention", backend, inputs, attention.call(inputs, queries, keys, heads, **options), padding)


@pytest.mark.parametrize(
    ("backend", "device"), [each for each in targets("paged_attention") if each.values[0] != "flashinfer"]
)
@quickly
@given(
    st.lists(st.tuples(st.integers(0, 700), st.integers(0, 2) | st.integers(0, 150)), min_size=1, max_size=6),
    groups,
    scoring,
    st.integers(0, 3),
)
def test_paged_attention(backend, device, lengths, heads, options, spare_rows):
    inputs = Inputs(device, torch.float16)
    arguments = paged_attention.call(inputs, *zip(*lengths, strict=True), heads, padding=spare_rows, **options)
    check("paged_attention", backend, inputs, arguments, 0)
