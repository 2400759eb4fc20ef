"""The Triton kernels compile for GPUs that are not here, with the arguments that real calls give them."""

import pytest
import torch

from support import case_arguments

CALLS = [
    ("rope", "partial GPT-J", torch.bfloat16, {}),
    ("mrope", "plain", torch.bfloat16, {}),
    ("mrope", "interleaved", torch.bfloat16, {}),
    ("kv_cache_write", "e5m2, tensor scales, HND", torch.bfloat16, {}),
    ("kv_cache_write", "e4m3", torch.bfloat16, {}),
    ("kv_cache_read", "scales", torch.float8_e4m3fn, {}),
    ("rope_kv_write", "norms", torch.bfloat16, {}),
    ("rope_mla_write", "norm, 128 heads", torch.bfloat16, {}),
    ("rms_norm", "heads before tokens", torch.bfloat16, {}),
    ("add_rms_norm", "in place, very wide", torch.float16, {}),
    ("add_rms_norm", "float32 residual", torch.bfloat16, {}),
    ("rms_norm_backward", "after an addition", torch.bfloat16, {}),
    ("act_and_mul", "gelu", torch.bfloat16, {}),
    ("act_and_mul_backward", "gelu_tanh", torch.bfloat16, {}),
    ("kv_cache_read", "scales", torch.float8_e5m2, {}),
    ("copy_blocks", "between layouts", torch.float8_e4m3fn, {}),
    ("locate_tokens", "plain", torch.int32, {}),
    ("locate_tokens", "decodes and padding", torch.int64, {}),
    ("kv_cache_append", "no table", torch.bfloat16, {}),
    ("kv_cache_append", "packed", torch.bfloat16, {}),
    ("kv_cache_append", "only keys", torch.float16, {"is_neox": False}),
    ("kv_cache_append", "e5m2", torch.bfloat16, {}),
    ("attention", "packed", torch.bfloat16, {}),
    ("attention", "decode", torch.float32, {}),
    ("attention_backward", "every option", torch.bfloat16, {}),
    ("attention_backward", "packed", torch.bfloat16, {}),
    ("paged_attention", "decode, cap and scale", torch.bfloat16, {}),
    ("paged_attention", "decode, sinks", torch.float16, {"soft_cap": 1e30}),
    ("paged_attention", "latent attention", torch.bfloat16, {}),
    ("paged_attention", "head size 256", torch.bfloat16, {}),
    ("paged_attention", "batch-invariant", torch.bfloat16, {}),
    ("paged_attention", "head size 256", torch.float16, {"batch_invariant": True}),
    ("attention", "packed", torch.float32, {"batch_invariant": True}),
    ("paged_attention", "every mask", torch.bfloat16, {}),
    ("merge_attention", "plain", torch.bfloat16, {}),
]


@pytest.mark.parametrize(
    "name", ["h100", *(pytest.param(gpu, marks=pytest.mark.sweep) for gpu in ("a100", "b200", "mi300x"))]
)
@pytest.mark.parametrize(("op", "case", "dtype", "options"), CALLS, ids=[f"{op}-{case}" for op, case, *_ in CALLS])
def test_a_kernel_compiles_and_fits_in_shared_memory(op, case, dtype, options, name, mock_gpu):
    gpu = mock_gpu(name, compiles=True)
    gpu.call(op, case_arguments(op, case, dtype=dtype) | options)
    assert gpu.compiled
    for kernel in gpu.compiled:
        assert kernel.real.asm["cubin" if gpu.facts.sm else "hsaco"]
        assert kernel.real.metadata.shared <= gpu.facts.shared_bytes


@pytest.mark.parametrize("name", ["a100", "l40s", "h100"])
@pytest.mark.parametrize("case", ["query scale", "query scale, float16 out", "head size 256", "latent attention"])
def test_attention_from_a_float8_query_compiles_and_fits_in_shared_memory(case, name, mock_gpu):
    gpu = mock_gpu(name, compiles=True)
    gpu.call("paged_attention", case_arguments("paged_attention", case, dtype=torch.float8_e4m3fn))
    assert gpu.compiled
    assert max(kernel.real.metadata.shared for kernel in gpu.compiled) <= gpu.facts.shared_bytes


def test_the_two_passes_for_wide_heads_fit_in_shared_memory(mock_gpu):
    gpu = mock_gpu("h100", compiles=True)
    gpu.call("attention_backward", case_arguments("attention_backward", "head size 256", dtype=torch.bfloat16))
    assert [kernel.name for kernel in gpu.compiled] == ["grad_query", "grad_key_value", "grad_key_value"]
    assert max(kernel.real.metadata.shared for kernel in gpu.compiled) <= gpu.facts.shared_bytes


@pytest.mark.parametrize(("soft_cap", "is_approximate"), [(50.0, True), (1000.0, False)])
def test_only_a_moderate_cap_multiplies_the_error_of_the_hardwares_tanh(soft_cap, is_approximate, mock_gpu):
    gpu = mock_gpu("h100", compiles=True)
    arguments = case_arguments("paged_attention", "decode, cap and scale", dtype=torch.bfloat16)
    gpu.call("paged_attention", arguments | {"soft_cap": soft_cap})
    assert ("tanh.approx" in gpu.compiled[0].real.asm["ptx"]) == is_approximate
