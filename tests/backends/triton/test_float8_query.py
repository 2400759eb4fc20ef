"""A float8 query in Triton's interpreter.

The backend declines float8 there, since the interpreter takes e4m3's NaN for 480 and rounds wrongly. It does read
finite values rightly, which is all that attention with a float16 result needs.
"""

import pytest
import torch

from opreg import registry
from opreg_triton import target
from support import case_arguments

pytestmark = [
    pytest.mark.interpreter,
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # the interpreter's NumPy reports each overflow
]


@pytest.fixture(autouse=True)
def _float8_is_taken(scratch_registry, monkeypatch):
    monkeypatch.setattr(target, "declines", lambda call, result=None: None)


def check(case, **options):
    """Raises unless the result is within the operator's tolerance of the reference's."""
    arguments = case_arguments("paged_attention", case, dtype=torch.float8_e4m3fn) | options
    shape = *arguments["query"].shape[:2], arguments["value_cache"].shape[-1]
    arguments["out"] = torch.empty(shape, dtype=torch.float16)
    return registry.get("paged_attention").check(**arguments, backend="triton")


@pytest.mark.parametrize(
    "case",
    [
        "decode",
        "query scale",
        "query scale, cap and sinks",
        "query scale for each head",
        "query scale, gaps between elements",
        "every mask",
        "head size 96",
        "latent attention",
    ],
)
def test_the_result_is_the_references(case):
    assert check(case) < 0.01


@pytest.mark.parametrize(("q_scale", "k_scale"), [(1e30, 1e-30), (1e30, 1e30), (1e-30, 1e-30)])
def test_extreme_scales_give_the_references_result(q_scale, k_scale):
    assert check("decode", q_scale=q_scale, k_scale=k_scale) < 0.01
