"""`rms_norm` and `add_rms_norm`."""

from collections.abc import Callable

from opreg import Call
from opreg_cpp import compiler, limits
from opreg_cpp.claims import implement
from opreg_native.rows import NormKernel, add_rms_norm, rms_norm


def load(call: Call) -> Callable[..., None]:
    defines = {"dtype": call.dtype, "weight_dtype": call.weight.dtype}
    return limits.with_threads(compiler.load(NormKernel, "norm.cpp", defines, fuses=False))


for function in (rms_norm, add_rms_norm):
    implement(function.__name__, features=["strided"], prepare=load)(function)
