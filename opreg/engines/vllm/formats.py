"""The cache formats under vLLM's names. They fill vLLM's pages, in opreg's own layout."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from vllm.config.cache import is_known_kv_cache_dtype, register_kv_cache_dtype
from vllm.v1.kv_cache_interface import KVQuantMode, get_kv_quant_mode

from opreg_reference.formats import FORMATS, KvFormat

NAMES: dict[str, KvFormat] = {"int8_per_token_head": "int8", "int4_per_token_head": "int4", "k8v4": "k8v4"}


class K8v4:
    """What vLLM asks of a `--kv-cache-dtype` that it does not have."""

    name = "k8v4"

    def torch_dtype(self) -> torch.dtype:
        return torch.uint8

    def quant_mode(self) -> Any:
        return KVQuantMode.CUSTOM


def register() -> None:
    if not is_known_kv_cache_dtype(K8v4.name):
        register_kv_cache_dtype(K8v4.name)(K8v4)


def with_page_size(spec: Any) -> Any:
    """For the two formats that vLLM has, it is the size of vLLM's own pages."""
    kv_format = next((ours for name, ours in NAMES.items() if get_kv_quant_mode(name) == spec.kv_quant_mode), None)
    if kv_format is None or spec.state_content_bytes is not None:
        return spec
    keys, values = FORMATS[kv_format]
    return replace(spec, state_content_bytes=keys.row_bytes(spec.head_size) + values.row_bytes(spec.head_size_v))


def caches_in(pages: Tensor, kv_format: KvFormat, head_size: int) -> tuple[Tensor, Tensor]:
    """vLLM's are `[blocks, H, block_size, bytes]`. Each head of a page gets its keys, and then its values.

    Where vLLM has put a page's tokens before its heads, the page is still one run of bytes, and is cut up anew.
    """
    blocks, heads, block_size, both_bytes = pages.shape
    pages, (keys, values) = pages.view(torch.uint8), FORMATS[kv_format]
    head_stride, start = max(pages.stride(1), block_size * both_bytes), int(pages.storage_offset())

    def cache(row_bytes: int, width: int, offset: int) -> Tensor:
        shape = blocks, heads, block_size, row_bytes // width, width
        return pages.as_strided(shape, (pages.stride(0), head_stride, row_bytes, width, 1), start + offset)

    key_bytes = keys.row_bytes(head_size)
    return cache(key_bytes, keys.width, 0), cache(both_bytes - key_bytes, values.width, block_size * key_bytes)
