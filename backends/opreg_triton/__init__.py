"""Triton kernels for NVIDIA and AMD. With TRITON_INTERPRET=1 they also run, slowly, on the CPU."""

from opreg import kit, registry
from opreg_triton import target

registry.add_backend("triton", rank=20, unavailable=target.unavailable, version=target.triton_version)
kit.import_modules(__name__)
