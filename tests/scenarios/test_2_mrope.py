"""Scenario 2: MRoPE for Qwen2-VL. That the kernel compiles for AMD is among the Triton backend's tests."""

from functools import cache, lru_cache
from typing import NamedTuple

import pytest
import torch

from opreg import get_rope
from support import grid, only

HEAD_SIZE = 128


class Case(NamedTuple):
    query_heads: int
    kv_heads: int
    max_position: int
    ranks: int
    dtype: torch.dtype
    tokens: int
    scaling: str


CASES = [
    Case(*model, ranks, dtype, tokens, scaling)
    for model in [(28, 4, 32768), (64, 8, 32768), (64, 8, 128000)]
    for ranks in (1, 2)
    for dtype in (torch.bfloat16, torch.float32)
    for tokens in (11, 8192)
    for scaling in ("unscaled", "yarn", "interleaved yarn")
]


def too_slow_for_a_cpu(case):
    return case.tokens == 8192 and (case.query_heads, case.ranks) != (28, 2)


@cache
def layer_for(max_position, scaling, device):
    yarn = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": max_position}
    rules = {"unscaled": {"type": "mrope"}, "yarn": yarn, "interleaved yarn": yarn | {"mrope_interleaved": True}}
    rope_scaling = rules[scaling] | {"mrope_section": [16, 24, 24]}
    layer = get_rope(HEAD_SIZE, rotary_dim=HEAD_SIZE, max_position=max_position, base=1e6, rope_scaling=rope_scaling)
    return layer.to(device)


@lru_cache(maxsize=1)
def problem(case, device):
    layer = layer_for(case.max_position, case.scaling, device)
    positions = torch.randint(case.max_position // 4, (3, case.tokens), device=device)
    query, key = (
        torch.randn(case.tokens, heads // case.ranks * HEAD_SIZE, dtype=case.dtype, device=device)
        for heads in (case.query_heads, case.kv_heads)
    )
    return layer, (positions, query, key), layer.forward_native(positions, query, key)


@pytest.mark.parametrize(("case", "backend", "device"), grid("mrope", CASES, too_slow_for_a_cpu=too_slow_for_a_cpu))
def test_mrope_equals_the_native_path(case, backend, device):
    layer, inputs, expected = problem(case, device)
    with only(backend):
        actual = layer(*inputs)
    if not all(map(torch.equal, actual, expected)):  # far quicker, and most backends give the same bits
        torch.testing.assert_close(actual, expected, atol=1e-2, rtol=1.6e-2)
