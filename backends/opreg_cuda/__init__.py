"""Our CUDA kernels, for NVIDIA sm_80 and up. Each variant is built by nvcc on first use."""

from opreg import Call, registry
from opreg.native import preamble
from opreg.native.build import Kernel
from opreg_cuda import nvcc

registry.add_backend("cuda", rank=10, unavailable=nvcc.unavailable, version=nvcc.version)


def _load_preamble(call: Call) -> Kernel:
    return nvcc.load("preamble.cu", nvcc.architecture(call.device), preamble.defines(call))


preamble.register("cuda", "cuda", _load_preamble)
