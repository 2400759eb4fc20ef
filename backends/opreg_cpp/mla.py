"""`mla_cache_write` and `rope_mla_write`."""

from collections.abc import Callable

from opreg import Call
from opreg_cpp import compiler, limits
from opreg_cpp.claims import implement
from opreg_native.kv_cache import with_mark
from opreg_native.mla import LatentKernel, defines, mla_cache_write, rope_mla_write


def declines(call: Call) -> str | None:
    return limits.declines_sizes(defines(call))


def load(call: Call) -> Callable[..., None]:
    return limits.with_threads(compiler.load(LatentKernel, "latent.cpp", defines(call), fuses=False))


for function in (mla_cache_write, rope_mla_write):
    implement(
        function.__name__,
        features=["strided", "float8_cache"],
        declines=declines,
        prepare=with_mark(function.__name__, load),
    )(function)
