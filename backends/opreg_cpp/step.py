"""`kv_cache_append`. `locate_tokens` is left to `torch`: on the CPU, checking its indices is most of the work."""

from collections.abc import Callable

from opreg import Call
from opreg_cpp import compiler, limits
from opreg_cpp.claims import implement
from opreg_native.kv_cache import with_mark
from opreg_native.step import AppendKernel, append_defines, kv_cache_append


def load_append(call: Call) -> Callable[..., None]:
    return limits.with_threads(compiler.load(AppendKernel, "append.cpp", append_defines(call), fuses=False))


implement("kv_cache_append", features=["strided", "float8_cache"], prepare=with_mark("kv_cache_append", load_append))(
    kv_cache_append
)
