"""`kv_cache_write` and `rope_kv_write`."""

from functools import partial

from opreg import registry
from opreg_cpp import preamble
from opreg_native.kv_cache import RopeWriteKernel, WriteKernel, kv_cache_write, rope_kv_write

for function, signature in ((kv_cache_write, WriteKernel), (rope_kv_write, RopeWriteKernel)):
    registry.implement(
        function.__name__,
        backend="cpp",
        devices=["cpu"],
        features=["strided", "float8_cache", "value_size"],
        graph_safe=True,
        same_bits=True,
        symbolic=True,
        declines=preamble.declines,
        prepare=partial(preamble.load, signature),
    )(function)
