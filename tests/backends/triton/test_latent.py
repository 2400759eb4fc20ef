"""Where the value cache is the start of the key cache, as in MLA, each row is loaded once for both products."""

import re

import pytest
import torch

from opreg import Inputs, registry
from opreg.ops.attention.cases import paged
from support import implementations

DEVICES = [pytest.param("cpu", marks=pytest.mark.interpreter), pytest.param("cuda", marks=pytest.mark.gpu)]
MIXED = {"kv_lens": (150, 20, 70), "q_lens": (1, 20, 3)}
DEEPSEEK = (576, 512)


def latent_call(sizes, heads=(4, 1), device="cpu", dtype=torch.float16, **keywords):
    arguments = paged.call(Inputs(device, dtype), heads=heads, sizes=(sizes[0], 1), scale=sizes[0] ** -0.5, **keywords)
    arguments["value_cache"] = arguments["key_cache"][..., : sizes[1]]
    return implementations("paged_attention")["triton"].spec.bind(**arguments)


def error_of(arguments):
    """Raises unless the result is within the operator's tolerance of the reference's."""
    return registry.get("paged_attention").check(**arguments, backend="triton")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("sizes", [DEEPSEEK, (288, 256), (128, 128), (128, 64), (96, 40), (80, 72), (576, 16)], ids=str)
@pytest.mark.parametrize("lengths", [{}, MIXED], ids=["decode", "mixed"])
def test_the_result_is_the_references(lengths, sizes, device):
    assert error_of(latent_call(sizes, device=device, return_lse=True, **lengths)) < 0.01


@pytest.mark.parametrize("device", DEVICES)
def test_masks_and_several_kv_heads_work_on_a_latent_cache(device):
    arguments = latent_call((96, 64), (4, 2), device, layout="HND", window=50, soft_cap=3.0, sinks=True, **MIXED)
    assert error_of(arguments | {"tree_mask": torch.rand(24, 20, device=device) < 0.7}) < 0.01


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("sizes", [(96, 32), (64, 32), (128, 64)], ids=str)
def test_values_that_only_resemble_the_keys_start_are_loaded(sizes, device):
    """One prepared function gets them all, since a call's metadata does not show addresses."""
    arguments = latent_call(sizes, device=device, **MIXED)
    keys, implementation = arguments["key_cache"], implementations("paged_attention")["triton"]
    attend = implementation.bind(implementation.spec.describe(arguments))
    size = sizes[1]
    start = keys[..., :size]
    views = {"start": start, "later": keys[..., size : 2 * size], "other": (-keys)[..., :size]}
    for name, values in (views | {"strided": keys[..., : 2 * size : 2], "start again": start}).items():
        given = arguments | {"value_cache": values}
        expected = implementation.spec.reference(**given)
        torch.testing.assert_close(attend(**given), expected, rtol=2e-3, atol=2e-3, msg=f"{name}: {{}}".format)


def test_deepseeks_kernel_has_no_load_of_values(mock_gpu):
    def wide_loads(arguments):
        gpu.launches.clear()
        gpu.call("paged_attention", arguments)
        return len(re.findall(r"tt\.load .*tensor<\d+x512x", gpu.launches[0].kernel.real.asm["ttir"]))

    gpu, arguments = mock_gpu("h100", compiles=True), latent_call(DEEPSEEK, (16, 1), dtype=torch.bfloat16)
    assert wide_loads(arguments) == 2  # the query and the keys
    assert wide_loads(arguments | {"value_cache": arguments["key_cache"].clone()[..., :512]}) == 3


@pytest.mark.parametrize("name", ["a100", "l40s", "h100"])
@pytest.mark.parametrize(
    ("sizes", "heads", "lengths"),
    [(DEEPSEEK, 16, {}), (DEEPSEEK, 32, {}), (DEEPSEEK, 16, MIXED), ((288, 256), 40, MIXED), ((192, 128), 16, MIXED)],
    ids=["16 heads", "32 heads", "mixed", "MiniCPM3", "192 and 128"],
)
@pytest.mark.sweep
def test_the_kernel_compiles_and_fits_in_shared_memory(sizes, heads, lengths, name, mock_gpu):
    gpu = mock_gpu(name, compiles=True)
    gpu.call("paged_attention", latent_call(sizes, (heads, 1), dtype=torch.bfloat16, **lengths))
    assert gpu.launches[0].arguments[-1].is_latent
    assert gpu.launches[0].kernel.real.metadata.shared <= gpu.facts.shared_bytes
