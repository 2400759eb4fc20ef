"""`locate_tokens` and `kv_cache_append`."""

from functools import partial

from opreg import Call
from opreg_cuda import claims, nvcc
from opreg_native.kv_cache import with_mark
from opreg_native.step import AppendKernel, LocateKernel, append_defines, kv_cache_append, locate_tokens

implement = partial(claims.implement, features=["strided", "float8_cache"], same_bits=True, marks_skips=True)


def load_locate(call: Call) -> LocateKernel:
    return nvcc.load(LocateKernel, "step/locate.cu", nvcc.architecture(call.device), {})


def load_append(call: Call) -> AppendKernel:
    return nvcc.load(AppendKernel, "step/append.cu", nvcc.architecture(call.device), append_defines(call))


implement("locate_tokens", prepare=with_mark("locate_tokens", load_locate))(locate_tokens)
implement("kv_cache_append", prepare=with_mark("kv_cache_append", load_append))(kv_cache_append)
