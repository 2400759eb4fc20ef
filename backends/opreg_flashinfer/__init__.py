"""FlashInfer's kernels behind opreg's contract. They trust every index, so indices are made safe first."""

from functools import partial
from importlib import metadata

import torch

from opreg import registry
from opreg_flashinfer import attention, kv_cache, library, paged, rope

registry.add_backend(
    "flashinfer", rank=30, unavailable=library.unavailable, version=lambda: metadata.version("flashinfer-python")
)

_implement = partial(
    registry.implement,
    backend="flashinfer",
    devices=["cuda"],
    dtypes=[torch.float16, torch.bfloat16],
    features=["strided"],
    graph_safe=True,
)

_implement("rope", declines=rope.declines, prepare=library.with_module("rope"))(rope.rope)
_implement("kv_cache_write", declines=kv_cache.declines, prepare=library.with_module("page"))(kv_cache.kv_cache_write)
_implement("attention", declines=attention.declines, prepare=attention.prepare)(attention.attention)
_implement(
    "paged_attention",
    features=["strided", "float8_cache"],
    graph_safe=False,
    declines=paged.declines,
    prepare=paged.prepare,
)(paged.paged_attention)
_implement("merge_attention", declines=attention.declines_merge, prepare=library.with_module("cascade"))(
    attention.merge_attention
)
