"""`kv_cache_write` and `rope_kv_write`."""

from functools import partial

from opreg_cuda import preamble
from opreg_cuda.claims import declines_packed_rows, implement
from opreg_native.kv_cache import RopeWriteKernel, WriteKernel, kv_cache_write, rope_kv_write, with_mark

for function, signature in ((kv_cache_write, WriteKernel), (rope_kv_write, RopeWriteKernel)):
    implement(
        function.__name__,
        features=["strided", "float8_cache", "value_size"],
        same_bits=True,
        declines=declines_packed_rows,
        prepare=with_mark(function.__name__, partial(preamble.load, signature)),
        marks_skips=True,
    )(function)
