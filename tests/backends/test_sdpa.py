"""What `sdpa` does around torch's kernels."""

import pytest
import torch

import opreg_reference
from opreg import Inputs, registry
from opreg.ops.attention.cases import dense
from opreg_sdpa import attention


def test_cudnn_sees_few_lengths_and_none_much_too_long():
    lengths = {tokens: attention.planned_length(tokens) for tokens in range(1, 2**17 + 1)}
    assert len(set(lengths.values())) == 64
    assert all(tokens <= length < max(tokens + 128, tokens * 1.125) for tokens, length in lengths.items())


@pytest.mark.parametrize("shape", [(2,), (128,), (2, 129), (2100,)], ids=str)
def test_padding_to_a_planned_length_changes_nothing(shape):
    query, key, value = torch.randn(*shape, 8, 16).split([4, 2, 2], dim=-2)
    lengths = []

    def kernel(query, *rest):  # whose lse has a further dimension, like cuDNN's
        lengths.append(query.shape[2])
        out, lse = attention.on_cpu(query, *rest)
        return out, lse[..., None]

    actual = attention.attention(attention.padding(kernel), query, key, value, causal=True, return_lse=True)
    torch.testing.assert_close(actual, opreg_reference.attention(query, key, value, causal=True, return_lse=True))
    assert lengths[0] % 128 == 0
    assert all(each.is_contiguous() for each in actual)


@pytest.mark.parametrize("kernel", [attention.padding(attention.on_cudnn), attention.on_flash], ids=["cudnn", "flash"])
def test_the_gpus_kernels_are_called_as_torch_declares_them(kernel):
    query, key, value = torch.empty(3, 200, 8, 64, dtype=torch.bfloat16, device="meta").split([4, 2, 2], dim=2)
    out, lse = attention.attention(kernel, query, key, value, causal=True, return_lse=True)
    assert (out.shape, out.dtype, lse.shape, lse.dtype) == (query.shape, query.dtype, (3, 200, 4), torch.float32)


@pytest.mark.parametrize(("std", "scale"), [(1, 2.0**-60), (1, 16), (30, None), (3000, 1)])
@pytest.mark.parametrize("causal", [False, True])
def test_extreme_scores_give_the_references_result(std, scale, causal, device):
    arguments = dense.call(
        Inputs(device, torch.float16), 128, 128, std=std, scale=scale, causal=causal, return_lse=True
    )
    for variant in ("cpu",) if device.type == "cpu" else ("cudnn", "flash"):
        assert registry.get("attention", backend="sdpa", variant=variant).check(**arguments) >= 0


def test_the_mean_of_many_equal_values_is_that_value():
    query, value = torch.zeros(5, 1, 24), torch.full((2**18, 1, 24), 0.7)
    torch.testing.assert_close(
        registry.get("attention", backend="sdpa")(query, value, value), value[:5], rtol=1e-4, atol=0
    )


def test_autocast_reaches_no_kernel():
    states = []

    def kernel(*arguments):
        states.append(torch.is_autocast_enabled("cpu"))
        return attention.on_cpu(*arguments)

    with torch.autocast("cpu"):
        assert attention.attention(kernel, *torch.ones(3, 4, 1, 8)).dtype == torch.float32
    assert states == [False]
