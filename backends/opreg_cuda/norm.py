"""`rms_norm` and `add_rms_norm`."""

from opreg import Call
from opreg_cuda import nvcc
from opreg_cuda.claims import MOST_THREADS, implement
from opreg_native.rows import NORM_FEATURES, NormKernel, add_rms_norm, norm_defines, rms_norm

WIDEST = 2**24


def declines(call: Call) -> str | None:
    size = call.x.shape[-1]
    if size > WIDEST or call.x.numel() > MOST_THREADS * size:
        return f"takes fewer than 2**31 rows, of up to {WIDEST} elements"
    return None


def load(call: Call) -> NormKernel:
    defines = norm_defines(call) | {"size": int(call.x.shape[-1])}
    return nvcc.load(NormKernel, "norm/norm.cu", nvcc.architecture(call.device), defines)


for function in (rms_norm, add_rms_norm):
    implement(function.__name__, features=NORM_FEATURES, same_bits=True, declines=declines, prepare=load)(function)
