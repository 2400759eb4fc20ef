"""Triton kernels for NVIDIA and AMD. With TRITON_INTERPRET=1 they also run, slowly, on the CPU."""

from collections.abc import Callable
from functools import partial
from importlib import metadata
from typing import Any

from opreg import registry
from opreg_triton import attention, kv_cache, launch, rope
from opreg_triton.script import Script, played

registry.add_backend("triton", rank=20, unavailable=launch.unavailable, version=lambda: metadata.version("triton"))

_implement = partial(
    registry.implement,
    backend="triton",
    devices=["cuda", "cpu"] if launch.INTERPRETED else ["cuda"],
    graph_safe=True,
    same_bits=True,
    declines=launch.declines,
)
_ANY_CACHE = ("strided", "float8_cache", "value_size")
_function: Callable[..., Any]

for _function in (rope.rope, rope.mrope):
    _implement(_function.__name__, features=["strided"], prepare=partial(Script, _function))(played(_function))
for _function in (kv_cache.kv_cache_write, kv_cache.rope_kv_write):
    _implement(_function.__name__, features=_ANY_CACHE, prepare=partial(Script, _function))(played(_function))
for _function in (attention.attention, attention.paged_attention):
    _prepare = partial(attention.prepare, _function)
    _implement(_function.__name__, features=_ANY_CACHE, declines=attention.declines, prepare=_prepare)(
        played(_function)
    )
# It may have to copy its inputs, which a script cannot.
_implement("merge_attention", features=["strided"], prepare=launch.prepare)(attention.merge_attention)
