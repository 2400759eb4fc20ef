"""`kv_cache_read` and `copy_blocks`."""

from collections.abc import Callable

from opreg import Call
from opreg.kit import CACHE_DTYPES, BlockViews
from opreg_cpp import compiler, limits
from opreg_cpp.claims import implement
from opreg_native.cache_copy import CopyKernel, ReadKernel, copy_blocks, kv_cache_read, read_defines
from opreg_native.kv_cache import with_mark


def declines_read(call: Call) -> str | None:
    return limits.declines_sizes(read_defines(call)) if call.kv_format else None


def load_read(call: Call) -> Callable[..., None]:
    return limits.with_threads(compiler.load(ReadKernel, "cache_read.cpp", read_defines(call), fuses=False))


def load_copy(call: Call) -> tuple[Callable[..., None], BlockViews]:
    kernel = compiler.load(CopyKernel, "copy_blocks.cpp", {"itemsize": call.dtype.itemsize}, fuses=False)
    return limits.with_threads(kernel), BlockViews.of(call)


implement(
    "kv_cache_read",
    dtypes=CACHE_DTYPES,
    features=["strided", "float8_cache", "value_size"],
    declines=declines_read,
    prepare=load_read,
)(kv_cache_read)
implement(
    "copy_blocks",
    dtypes=CACHE_DTYPES,
    features=["strided", "float8_cache"],
    prepare=with_mark("copy_blocks", load_copy),
)(copy_blocks)
