"""Triton kernels for NVIDIA and AMD. With TRITON_INTERPRET=1 they also run, slowly, on the CPU."""

from functools import partial
from importlib import metadata

from opreg import registry
from opreg_triton import attention, kv_cache, launch, rope

registry.add_backend("triton", rank=20, unavailable=launch.unavailable, version=lambda: metadata.version("triton"))

_implement = partial(
    registry.implement,
    backend="triton",
    devices=["cuda", "cpu"] if launch.INTERPRETED else ["cuda"],
    graph_safe=True,
    same_bits=True,
    declines=launch.declines,
    prepare=launch.prepare,
)
_ANY_CACHE = ("strided", "float8_cache", "value_size")

_implement("rope", features=["strided"])(rope.rope)
_implement("mrope", features=["strided"])(rope.mrope)
_implement("kv_cache_write", features=_ANY_CACHE)(kv_cache.kv_cache_write)
_implement("rope_kv_write", features=_ANY_CACHE)(kv_cache.rope_kv_write)
_attending = partial(_implement, features=_ANY_CACHE, declines=attention.declines, prepare=attention.prepare)
_attending("attention")(attention.attention)
_attending("paged_attention")(attention.paged_attention)
_implement("merge_attention", features=["strided"])(attention.merge_attention)
