"""Our C++ kernels for the CPU. Each is built on first use, for this machine's instruction set."""

from opreg import kit, registry
from opreg_cpp import compiler

registry.add_backend("cpp", rank=40, unavailable=compiler.unavailable, version=compiler.version)
kit.import_modules(__name__)
