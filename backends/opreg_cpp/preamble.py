"""The build and the limit of the kernel behind rope.py and kv_cache.py."""

from collections.abc import Callable

from opreg import Call
from opreg_cpp import compiler, limits
from opreg_native.preamble import defines


def declines(call: Call) -> str | None:
    return limits.declines_sizes(defines(call))


def load(signature: Callable[..., Callable[..., None]], call: Call) -> Callable[..., None]:
    return limits.with_threads(compiler.load(signature, "preamble.cpp", defines(call), fuses=False))
