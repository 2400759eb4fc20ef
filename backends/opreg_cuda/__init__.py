"""Our CUDA kernels, for NVIDIA sm_80 and up. nvcc builds each on first use."""

from opreg import registry
from opreg_cuda import attention, kv_cache, nvcc, rope  # noqa: F401

registry.add_backend("cuda", rank=10, unavailable=nvcc.unavailable, version=nvcc.version)
