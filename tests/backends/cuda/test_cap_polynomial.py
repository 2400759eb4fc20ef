"""The polynomial that stands in for the cap's tanh. It is set up on the host, so this needs nvcc but no GPU."""

import math

import pytest
import torch

import opreg_native
from opreg import kit
from opreg_cuda import nvcc
from opreg_native.attention import AttentionKernel

pytestmark = pytest.mark.skipif(not nvcc.find(), reason="needs nvcc")

LOG2E, SCALE = math.log2(math.e), 128**-0.5
EPS = torch.finfo(torch.float16).eps
SOURCE = """
#include "attention/cap_polynomial.cuh"
void opreg::run(const Arguments& a) {
  const CapPolynomial polynomial(*a.scale / *a.soft_cap, *a.soft_cap * kLog2E, a.window);
  for (int i = 0; i < a.query.size(0); ++i) a.out.data<float>()[i] = polynomial.score(a.query.data<float>()[i], 0);
  a.lse.data<float>()[0] = polynomial.largest_product;
  a.lse.data<float>()[1] = polynomial.lowest_max;
}
"""


@pytest.fixture(scope="module")
def polynomial(tmp_path_factory):
    """Returns its values at `scores`, the highest score that it takes, and the lowest row max, all in base e."""
    source = tmp_path_factory.mktemp("sources") / "polynomial.cu"
    source.write_text(SOURCE)
    toolchain = kit.Toolchain((nvcc.find(), *nvcc.FLAGS), nvcc.version())
    kernel = kit.load_kernel(AttentionKernel, source, toolchain, includes=[nvcc.SOURCES, opreg_native.HEADERS])

    def evaluate(cap, keys, scores):
        products, out, limits = (scores / SCALE).float(), torch.empty(len(scores)), torch.empty(2)
        kernel(products, out, out, out, limits, None, None, None, None, False, SCALE, cap, False, keys, *[None] * 4)
        return out.double() / LOG2E, limits[0].item() * SCALE, limits[1].item() / LOG2E

    return evaluate


@pytest.mark.parametrize("cap", [0.5, 5.0, 10.0, 20.0, 30.0, 50.0, 128.0, 129.0, 1e3, 1e4, 1e6])
@pytest.mark.parametrize("keys", [1, 2**15, 2**30])
def test_no_number_of_keys_moves_the_row_sum_by_more_than_a_part_of_the_bound(polynomial, cap, keys):
    _, highest, lowest_max = polynomial(cap, keys, torch.zeros(1))
    near = torch.linspace(-highest, highest, 2001, dtype=torch.float64)
    error = polynomial(cap, keys, near)[0] - cap * torch.tanh(near / cap)
    assert (error.abs() <= 0.3 * EPS + 2e-7 * near.abs()).all()  # the second term is float32's rounding

    far = -highest * torch.logspace(0, 2, 5001, dtype=torch.float64)
    true, fitted = cap * torch.tanh(far / cap), polynomial(cap, keys, far)[0]
    lost = (torch.exp(true - lowest_max) - torch.exp(fitted - lowest_max)).abs().max()
    assert keys * lost <= EPS / 6


@pytest.mark.parametrize("cap", [30.0, 50.0])
def test_it_serves_rows_of_unit_normal_scores_over_32768_keys(polynomial, cap):
    """Among a first tile's 128 keys, one in 1e20 rows has no score above 0.5."""
    _, highest, lowest_max = polynomial(cap, 2**15, torch.zeros(1))
    assert highest > 8
    assert lowest_max < 0.5
