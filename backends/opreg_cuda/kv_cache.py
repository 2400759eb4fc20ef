"""`kv_cache_write` and `rope_kv_write`."""

from functools import partial

from opreg import registry
from opreg_cuda import preamble
from opreg_native.kv_cache import RopeWriteKernel, WriteKernel, kv_cache_write, rope_kv_write

for function, signature in ((kv_cache_write, WriteKernel), (rope_kv_write, RopeWriteKernel)):
    registry.implement(
        function.__name__,
        backend="cuda",
        devices=["cuda"],
        features=["strided", "float8_cache", "value_size"],
        graph_safe=True,
        same_bits=True,
        symbolic=True,
        prepare=partial(preamble.load, signature),
    )(function)
