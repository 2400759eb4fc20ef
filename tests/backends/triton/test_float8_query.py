"""A float8 query in Triton's interpreter, with a float16 result, since it computes bfloat16 wrongly."""

import pytest
import torch

from opreg import registry
from support import case_arguments

pytestmark = [
    pytest.mark.interpreter,
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # the interpreter's NumPy reports each overflow
]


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
