"""Our CUDA kernels, for NVIDIA sm_80 and up. nvcc builds each on first use."""

from opreg import kit, registry
from opreg_cuda import nvcc

registry.add_backend("cuda", rank=10, unavailable=nvcc.unavailable, version=nvcc.version)
kit.import_modules(__name__)
