"""The Triton kernels compile for GPUs that are not here, with the arguments that real calls give them."""

from types import SimpleNamespace

import pytest
import torch

from opreg.runtime.state import state
from opreg_triton import launch
from opreg_triton.launch import INTERPRETED, Target
from support import case_arguments

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(INTERPRETED, reason="the interpreter compiles nothing")

# name: Triton's target, and the shared memory that a program may use
GPUS = {
    "sm_80": (("cuda", 80, 32), 166912),
    "sm_90": (("cuda", 90, 32), 232448),
    "gfx942": (("hip", "gfx942", 64), 65536),
}
CALLS = [
    ("rope", "partial GPT-J"),
    ("mrope", "plain"),
    ("mrope", "interleaved"),
    ("kv_cache_write", "e5m2, tensor scales, HND"),
    ("rope_kv_write", "norms"),
    ("attention", "packed"),
    ("paged_attention", "decode, cap and scale"),
    ("paged_attention", "latent attention"),
    ("paged_attention", "head size 256"),
    ("merge_attention", "plain"),
]


def compile_call(op, case, dtype, gpu, monkeypatch):
    """The kernels that the case would launch on `gpu`."""
    from triton.backends.compiler import GPUTarget

    from opreg_triton import kernels

    (target, shared_bytes), compiled = GPUS[gpu], []
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget(*target),
        get_current_device=lambda: gpu,
        get_current_stream=lambda device: 0,
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)

    class Compiling(Target):
        def launch(self, kernel, programs, **arguments):
            compiled.append(getattr(kernels, kernel).warmup(grid=(programs,), **arguments, SM=self.sm))

    implementation = state.catalog.variants(state.catalog.spec(op), "triton")[0]
    sm = target[1] if target[0] == "cuda" else 0
    arguments = case_arguments(op, case, dtype=dtype)
    monkeypatch.setattr(launch, "target_of", lambda device: Compiling(device, sm, 132, shared_bytes))
    implementation.bind(implementation.spec.describe(arguments))(**arguments)
    return compiled


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize(("op", "case"), CALLS)
def test_a_kernel_compiles_and_fits_in_shared_memory(op, case, gpu, monkeypatch):
    compiled = compile_call(op, case, torch.bfloat16, gpu, monkeypatch)
    assert compiled
    for kernel in compiled:
        assert kernel.asm["hsaco" if gpu == "gfx942" else "cubin"]
        assert kernel.metadata.shared <= GPUS[gpu][1]
