"""The `cuda` backend, beyond the matrix."""

import pytest
import torch

from opreg import Inputs, registry
from opreg.native import preamble
from opreg.ops.cases import attention as dense
from opreg_cuda import attention, nvcc
from support import case_arguments

CALLS = [
    ("rope", "rotary_dim 6"),
    ("rope_kv_write", "e4m3 with norms"),
    ("mrope", "interleaved GPT-J"),
    ("paged_attention", "e4m3"),
    ("attention", "decode"),
]


@pytest.mark.skipif(not nvcc.find(), reason="needs nvcc")
@pytest.mark.parametrize(
    ("op", "case", "architecture"),
    [
        *((*call, architecture) for call in CALLS for architecture in ("80", "90a")),
        ("paged_attention", "head size 256", "90a"),
    ],
)
def test_the_sources_compile(op, case, architecture):
    call = registry._catalog.spec(op).describe(case_arguments(op, case, dtype=torch.bfloat16))
    source, defines = ("attention.cu", attention.defines) if "attention" in op else ("preamble.cu", preamble.defines)
    assert callable(nvcc.load(source, architecture, defines(call), rechecks=False))


def test_without_nvcc_the_reason_says_how_to_get_it(monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    assert "nvcc not found: install" in nvcc.unavailable(torch.device("cuda"))


@pytest.mark.gpu
def test_without_nvcc_triton_serves(monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    why = registry.get("rope").explain(**case_arguments("rope", device="cuda"))
    assert (why.backend, why.rejected["cuda"][:14]) == ("triton", "nvcc not found")


@pytest.mark.gpu
@pytest.mark.parametrize(("op", "case"), [("rope", "in place"), ("kv_cache_write", "e4m3"), ("rope_kv_write", "norms")])
def test_a_call_in_place_allocates_nothing(op, case):
    arguments = case_arguments(op, case, "cuda", torch.bfloat16)
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    registry.get(op)(**arguments)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before


@pytest.mark.gpu
@pytest.mark.parametrize("soft_cap", [1.0, 20.0, 30.0, 50.0, 1e4])
@pytest.mark.parametrize("std", [1.0, 4.0, 7.0, 30.0])
def test_the_caps_polynomial_gives_way_to_tanh_without_a_seam(soft_cap, std):
    arguments = dense.call(
        Inputs("cuda", torch.float16), 300, 1500, std=std, soft_cap=soft_cap, causal=True, return_lse=True
    )
    assert registry.get("attention").check(**arguments, backend="cuda") < 0.02
