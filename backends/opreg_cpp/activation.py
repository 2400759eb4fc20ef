"""`act_and_mul`."""

from collections.abc import Callable

from opreg import Call
from opreg_cpp import compiler, limits
from opreg_cpp.claims import implement
from opreg_native.rows import GateKernel, act_and_mul, gate_defines


def load(call: Call) -> Callable[..., None]:
    return limits.with_threads(compiler.load(GateKernel, "activation.cpp", gate_defines(call), fuses=True))


implement("act_and_mul", features=["strided"], prepare=load)(act_and_mul)
