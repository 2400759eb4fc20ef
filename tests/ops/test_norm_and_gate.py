"""What the norms and the gate promise beyond their parity cases."""

from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

import opreg
import opreg_reference as reference
from opreg import Inputs
from support import only, targets


@pytest.mark.parametrize(("backend", "device"), targets("add_rms_norm", interpreter=True))
@pytest.mark.parametrize("width", [128, 333, 4096])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_the_fused_norm_has_the_bits_of_a_sum_and_a_norm_whatever_the_layout(backend, device, width, dtype):
    inputs = Inputs(device, dtype)
    x, residual, weight = inputs.normal(33, width), inputs.normal(33, width, std=30), inputs.normal(width)
    with only(backend):
        expected = opreg.rms_norm(x + residual, weight, weight_offset=1.0), x + residual
        for view in (inputs.tensor, inputs.misaligned, inputs.spread, lambda rows: rows.T.contiguous().T):
            for inplace in (False, True):
                found = opreg.add_rms_norm(view(x), view(residual), weight, weight_offset=1.0, inplace=inplace)
                assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize(("backend", "device"), targets("add_rms_norm", interpreter=True))
@pytest.mark.parametrize("width", [333, 4096])
def test_a_float32_residual_keeps_what_16_bits_would_lose(backend, device, width):
    inputs = Inputs(device, torch.float16)
    x, weight = inputs.normal(9, width), inputs.normal(width)
    residual = inputs.normal(9, width, std=1e5, dtype=torch.float32)  # beyond float16's range
    summed = residual + x.float()
    with only(backend):
        expected = opreg.rms_norm(summed, weight).half(), summed
        for view in (torch.clone, inputs.misaligned, inputs.spread):
            for inplace in (False, True):
                given = view(x), view(residual)
                found = opreg.add_rms_norm(*given, weight, inplace=inplace)
                assert_close(given if inplace else found, expected, rtol=0, atol=0)
    assert_close(expected[0], functional.rms_norm(summed, [width], weight.float(), 1e-6).half())


@pytest.mark.parametrize("inplace", [False, True])
def test_a_float32_residual_has_a_float32_gradient_eagerly_and_compiled(inplace, device):
    def fused(x, residual, weight):
        given = x.clone(), residual.clone()
        returned = opreg.add_rms_norm(*given, weight, inplace=inplace)
        return given if inplace else returned

    def plain(x, residual, weight):
        summed = x + residual
        return functional.rms_norm(summed, [128], weight.float(), 1e-6).to(x.dtype), summed

    inputs = Inputs(device, torch.float16)
    leaves = [inputs.normal(5, 128), inputs.normal(5, 128, dtype=torch.float32), inputs.normal(128)]
    leaves, gradients = [leaf.requires_grad_() for leaf in leaves], [torch.randn_like(leaf) for leaf in leaves[:2]]
    torch.compiler.reset()
    results = [run(*leaves) for run in (plain, fused, torch.compile(fused, fullgraph=True, backend="aot_eager"))]
    expected, *found = ((result, torch.autograd.grad(result, leaves, gradients)) for result in results)
    assert_close(found, [expected] * 2)


def test_a_residual_that_is_narrower_than_x_is_refused():
    with pytest.raises(opreg.InvalidInputError, match=r"residual .* must be float32"):
        opreg.add_rms_norm(torch.ones(2, 8), torch.ones(2, 8).half(), torch.ones(8))


def test_the_references_agree_with_torchs_own_functions():
    x, weight = torch.randn(5, 24) * 3, torch.randn(24)
    gate, up = x.chunk(2, dim=-1)
    assert_close(reference.rms_norm(x, weight, 0.3, weight_offset=1.0), functional.rms_norm(x, [24], weight + 1, 0.3))
    assert_close(reference.act_and_mul(x), functional.silu(gate) * up)
    assert_close(reference.act_and_mul(x, "gelu"), functional.gelu(gate) * up)
    assert_close(reference.act_and_mul(x, "gelu_tanh"), functional.gelu(gate, approximate="tanh") * up)


@pytest.mark.parametrize("has_weight", [True, False])
@pytest.mark.parametrize("activation", ["silu", "sigmoid"])
def test_a_gated_norm_and_its_gradients_are_plain_torchs_eagerly_and_compiled(activation, has_weight, device):
    def ours(x, gate, weight=None):
        normed = opreg.rms_norm(x, weight, gate=gate, gate_activation=activation)
        return opreg.add_rms_norm(normed, x, weight)[0]

    def plain(x, gate, weight=None):
        normed = functional.rms_norm(x, [64], weight, 1e-6) * getattr(functional, activation)(gate)
        return functional.rms_norm(normed + x, [64], weight, 1e-6)

    leaves = [
        torch.randn(shape, device=device, requires_grad=True) for shape in [(5, 64), (5, 64), (64,)][: 2 + has_weight]
    ]
    torch.compiler.reset()
    results = [run(*leaves) for run in (plain, ours, torch.compile(ours, fullgraph=True, backend="aot_eager"))]
    expected, *found = ((result, torch.autograd.grad(result.sin().sum(), leaves)) for result in results)
    assert_close(found, [expected] * 2, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v4"])
def test_a_clamped_gate_and_its_gradient_are_transformers(family, device):
    source = pytest.importorskip(f"transformers.models.{family}.modeling_{family}")
    experts = source.GptOssExperts if family == "gpt_oss" else source.DeepseekV4Experts
    options = {"alpha": 1.702, "up_offset": 1.0, "interleaved": True} if family == "gpt_oss" else {}
    x = (torch.randn(9, 64, device=device) * 6).requires_grad_()
    theirs = experts._apply_gate(SimpleNamespace(limit=7.0, alpha=1.702, act_fn=functional.silu), x)
    results = theirs, opreg.act_and_mul(x, limit=7.0, **options)
    assert_close(*((result, torch.autograd.grad(result.square().sum(), x)) for result in results), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"limit": 0.0}, "limit"),
        ({"limit": torch.nan}, "limit"),
        ({"activation": "gelu", "alpha": 1.7}, "unless.*silu"),
    ],
)
def test_a_gate_that_makes_no_sense_is_refused(options, words):
    with pytest.raises(opreg.InvalidInputError, match=words):
        opreg.act_and_mul(torch.ones(2, 8), **options)


def test_an_offset_without_weights_is_refused():
    with pytest.raises(opreg.InvalidInputError, match=r"weight_offset.* 0 without weight"):
        opreg.rms_norm(torch.ones(2, 8), None, weight_offset=1.0)


def test_gemmas_offset_is_added_before_the_weight_is_rounded(device):
    x = torch.tensor([255.0, -255.0], dtype=torch.bfloat16, device=device)  # 1 + 2**-8 is no bfloat16
    weight = torch.full((2,), 2.0**-8, dtype=torch.bfloat16, device=device)
    assert opreg.rms_norm(x, weight, 255.0**2 * 7 / 9, weight_offset=1.0).tolist() == [193 / 256, -193 / 256]


@pytest.mark.parametrize("inplace", [False, True])
def test_a_layer_has_plain_torchs_gradients_and_compiles_once_for_all_token_counts(inplace, device):
    def layer(x, residual, weight):
        given = x * 2, residual * 3
        returned = opreg.add_rms_norm(*given, weight, inplace=inplace)
        normed, summed = given if inplace else returned
        return opreg.rms_norm(opreg.act_and_mul(torch.cat([normed, summed], dim=1)), weight)

    def plain(x, residual, weight):
        summed = x * 2 + residual * 3
        return functional.rms_norm(
            functional.silu(functional.rms_norm(summed, [128], weight, 1e-6)) * summed, [128], weight, 1e-6
        )

    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (5, 9, 33):
        leaves = [torch.randn(shape, device=device, requires_grad=True) for shape in [(tokens, 128)] * 2 + [(128,)]]
        with torch.compiler.set_stance("default" if tokens == 5 else "fail_on_recompile"):
            results = [run(*leaves) for run in (plain, layer, compiled)]
        expected, *found = ((result, torch.autograd.grad(result.sin().sum(), leaves)) for result in results)
        assert_close(found, [expected] * 2, rtol=1e-3, atol=1e-4)
