"""`rms_norm` and `add_rms_norm`."""

from collections.abc import Callable

from opreg import Call
from opreg_cpp import compiler, limits
from opreg_cpp.claims import implement
from opreg_native.rows import NORM_FEATURES, NormKernel, add_rms_norm, norm_defines, rms_norm


def load(call: Call) -> Callable[..., None]:
    return limits.with_threads(compiler.load(NormKernel, "norm.cpp", norm_defines(call), fuses=False))


for function in (rms_norm, add_rms_norm):
    implement(function.__name__, features=NORM_FEATURES, prepare=load)(function)
