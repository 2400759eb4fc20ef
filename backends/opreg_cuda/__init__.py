"""Our CUDA kernels, for NVIDIA sm_80 and up. Each variant is built by nvcc on first use."""

import torch

from opreg import Call, registry
from opreg.kit.kernel import Kernel
from opreg_cuda import attention, nvcc
from opreg_native import attention as native_attention
from opreg_native import preamble

registry.add_backend("cuda", rank=10, unavailable=nvcc.unavailable, version=nvcc.version)


def _load_preamble(call: Call) -> Kernel:
    return nvcc.load("preamble.cu", nvcc.architecture(call.device), preamble.defines(call), rechecks=True)


preamble.register("cuda", "cuda", prepare=_load_preamble)
native_attention.register(
    "cuda",
    "cuda",
    dtypes=[torch.float16, torch.bfloat16],
    features=["strided", "float8_cache"],
    graph_safe=True,
    declines=attention.declines,
    prepare=attention.prepare,
)
