"""Our C++ kernels for the CPU. Each is built on first use, for this machine's instruction set."""

from opreg import registry
from opreg_cpp import attention, compiler, kv_cache, rope  # noqa: F401

registry.add_backend("cpp", rank=40, unavailable=compiler.unavailable, version=compiler.version)
