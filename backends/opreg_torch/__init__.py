"""Vectorised torch: every operator on every device, with no compiler."""

from functools import partial

import torch

from opreg import registry
from opreg_torch import attention, kv_cache, rope

registry.add_backend("torch", rank=100, version=lambda: torch.__version__)

_implement = partial(registry.implement, backend="torch", graph_safe=True, same_bits=True)
_ANY_CACHE = ("strided", "float8_cache", "value_size")

_implement("rope", features=["strided"])(rope.rope)
_implement("mrope", features=["strided"])(rope.mrope)
_implement("kv_cache_write", features=_ANY_CACHE)(kv_cache.kv_cache_write)
_implement("rope_kv_write", features=_ANY_CACHE)(kv_cache.rope_kv_write)
_implement("attention", features=_ANY_CACHE, declines=attention.declines)(attention.attention)
_implement("paged_attention", features=_ANY_CACHE, declines=attention.declines)(attention.paged_attention)
_implement("merge_attention", features=["strided"])(attention.merge_attention)
