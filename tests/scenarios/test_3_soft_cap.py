"""Scenario 3: float16 attention with a logits soft cap, against the formula in float32."""

from functools import lru_cache
from typing import NamedTuple

import pytest
import torch

from opreg import registry
from opreg.runtime.backends.implementation import Implementation
from support import grid, only, targets

DECODE = "decode"  # one query, passed as [H, D]


class Case(NamedTuple):
    heads: int
    head_size: int
    keys: int
    queries: int | str
    soft_cap: float


LENGTHS = [(keys, DECODE) for keys in (1, 9, 81, 729, 33001)]
LENGTHS += [(keys, queries) for keys in (1, 17, 81, 987, 31111) for queries in (1, 17, 81, 987)]
CASES = [
    Case(heads, head_size, keys, queries, soft_cap)
    for heads in (4, 8, 32)
    for head_size in (128, 256)
    for keys, queries in LENGTHS
    for soft_cap in (1.0, 30.0, 50.0)
]


def too_slow_for_a_cpu(case):
    """Together, these would take minutes."""
    lanes, queries = case.heads * case.head_size, 1 if case.queries == DECODE else case.queries
    return case.keys * lanes > 2**25 or queries * case.keys * lanes > 2**30


@lru_cache(maxsize=1)
def keys_and_values(keys, heads, head_size, device):
    return torch.randn(2, keys, heads, head_size, device=device).half().unbind()


def formula(query, key, value, soft_cap):
    out = torch.empty(query.shape, device=query.device)
    for head in range(key.shape[1]):
        q, k, v = (x[..., head, :].float() for x in (query, key, value))
        scores = q @ k.T / q.shape[-1] ** 0.5
        out[..., head, :] = torch.softmax(soft_cap * torch.tanh(scores / soft_cap), dim=-1) @ v
    return out


@lru_cache(maxsize=1)
def problem(case, device):
    rows = () if case.queries == DECODE else (case.queries,)
    query = torch.randn(*rows, case.heads, case.head_size, device=device).half()
    key, value = keys_and_values(case.keys, case.heads, case.head_size, device)
    arguments = {"query": query, "key": key, "value": value, "soft_cap": case.soft_cap}
    return arguments, formula(**arguments)


def assert_matches(case, actual, expected):
    tolerance = 1e-3 if case.queries == DECODE else 1e-2
    assert actual.dtype == torch.float16
    torch.testing.assert_close(actual.float(), expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(("backend", "device"), targets("attention", option="soft_cap"))
def test_kernels_built_side_by_side_need_no_building_in_the_run(backend, device, monkeypatch, either_call_path):
    cases = [Case(4, head_size, 81, queries, 30.0) for head_size in (128, 256) for queries in (DECODE, 17)]
    problems = {case: problem(case, device) for case in cases}
    with only(backend):
        registry.warmup(("attention", arguments) for arguments, _ in problems.values())
        monkeypatch.setattr(Implementation, "bind", lambda *_: pytest.fail("a kernel was built in the run"))
        for case, (arguments, expected) in problems.items():
            assert_matches(case, registry.get("attention")(**arguments), expected)


@pytest.mark.parametrize(
    ("case", "backend", "device"), grid("attention", CASES, option="soft_cap", too_slow_for_a_cpu=too_slow_for_a_cpu)
)
def test_capped_attention_equals_the_formula(case, backend, device):
    arguments, expected = problem(case, device)
    with only(backend):
        actual = registry.get("attention")(**arguments)
    assert_matches(case, actual, expected)
