"""`mla_cache_write` and `rope_mla_write`."""

from opreg import Call
from opreg_cuda import nvcc
from opreg_cuda.claims import implement
from opreg_native.kv_cache import with_mark
from opreg_native.mla import LatentKernel, defines, mla_cache_write, rope_mla_write


def load(call: Call) -> LatentKernel:
    return nvcc.load(LatentKernel, "preamble/latent.cu", nvcc.architecture(call.device), defines(call))


for function in (mla_cache_write, rope_mla_write):
    implement(
        function.__name__,
        features=["strided", "float8_cache"],
        same_bits=True,
        prepare=with_mark(function.__name__, load),
        marks_skips=True,
    )(function)
