"""`kv_cache_read` and `copy_blocks`."""

from functools import partial

from opreg import Call
from opreg.kit import CACHE_DTYPES, BlockViews, CacheShape
from opreg_cuda import claims, nvcc
from opreg_native.cache_copy import CopyKernel, ReadKernel, copy_blocks, kv_cache_read, read_defines
from opreg_native.kv_cache import with_mark

implement = partial(claims.implement, dtypes=CACHE_DTYPES, same_bits=True)


def declines_read(call: Call) -> str | None:
    blocks, block_size, heads, key_size = CacheShape.of_keys(call.arguments)
    value_size = CacheShape.of_values(call.arguments).head_size
    pieces = heads * (-(-key_size // 4) + -(-value_size // 4))  # of a token, at most
    if blocks * block_size > claims.MOST_THREADS or call.slot_mapping.shape[0] * pieces > claims.MOST_THREADS:
        return "takes fewer than 2**31 slots, and reads fewer than 2**33 elements"
    return claims.declines_packed_rows(call)


def load_read(call: Call) -> ReadKernel:
    source = "cache_copy/read_packed.cu" if call.kv_format else "cache_copy/read.cu"
    return nvcc.load(ReadKernel, source, nvcc.architecture(call.device), read_defines(call))


def declines_copy(call: Call) -> str | None:
    is_huge = call.target.numel() > claims.MOST_THREADS * call.target.shape[call.dim]
    return "takes blocks of fewer than 2**31 elements" if is_huge else None


def load_copy(call: Call) -> tuple[CopyKernel, BlockViews]:
    return nvcc.load(CopyKernel, "cache_copy/blocks.cu", nvcc.architecture(call.device), {}), BlockViews.of(call)


implement(
    "kv_cache_read", features=["strided", "float8_cache", "value_size"], declines=declines_read, prepare=load_read
)(kv_cache_read)
implement(
    "copy_blocks",
    features=["strided", "float8_cache"],
    declines=declines_copy,
    prepare=with_mark("copy_blocks", load_copy),
    marks_skips=True,
)(copy_blocks)
