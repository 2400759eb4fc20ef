"""`act_and_mul`."""

import math

from opreg import Call
from opreg_cuda import nvcc
from opreg_cuda.claims import MOST_THREADS, implement
from opreg_native.rows import GateKernel, act_and_mul, gate_defines


def declines(call: Call) -> str | None:
    *rows, width = call.x.shape
    pieces = -(-width * call.dtype.itemsize // 32)
    return "takes results of up to 32 GB" if math.prod(rows) * pieces > MOST_THREADS else None


def load(call: Call) -> GateKernel:
    return nvcc.load(GateKernel, "activation/activation.cu", nvcc.architecture(call.device), gate_defines(call))


implement("act_and_mul", features=["strided"], declines=declines, prepare=load)(act_and_mul)
