"""The peers' RoPE and cache writes, each called as its own server calls it.

A peer takes an operator's name and arguments. It returns the call to time, with all planning and conversion
done beforehand, or None if it has no such kernel. It raises ImportError if it is not installed.
"""

from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from opreg.tuning.timing import Thunk
from opreg_reference.kv_cache import as_nhd

Peer = Callable[[str, SimpleNamespace], Thunk | None]


def sglang_kernel(module: str, name: str) -> Any:
    return getattr(import_module(f"sglang.kernels.ops.{module}"), name)


def vllm_ops() -> Any:
    if not hasattr(torch.ops._C, "rotary_embedding"):
        import_module("vllm._custom_ops")
    return torch.ops


def in_turn(*steps: Thunk) -> Thunk:
    return steps[0] if len(steps) == 1 else lambda: [step() for step in steps].clear()


def sglang(op: str, a: SimpleNamespace) -> Thunk | None:
    if "write" in op and (a.layout != "NHD" or a.k_scale is not None):
        return None
    if op == "mrope":
        sizes = list(a.sections), a.head_size, a.cos_sin_cache.shape[1]
        rows = a.query.flatten(1), a.key.flatten(1), _narrowed(a.cos_sin_cache, a.query.dtype), a.positions
        return partial(
            sglang_kernel("attention.rotary_triton", "triton_mrope_fused"), *rows, *sizes, False, False, a.is_neox, None
        )
    if op == "rope":
        lanes = a.cos_sin_cache.shape[1]
        rows = a.query[..., :lanes], a.key[..., :lanes], a.cos_sin_cache, a.positions
        return partial(sglang_kernel("attention.rope", "apply_rope_inplace"), *rows, is_neox=a.is_neox)
    caches = [cache.flatten(2).flatten(0, 1) for cache in (a.key_cache, a.value_cache)]
    if op == "kv_cache_write":
        return partial(
            sglang_kernel("kvcache.kvcache", "store_cache"),
            a.key.flatten(1),
            a.value.flatten(1),
            *caches,
            a.slot_mapping,
        )
    if a.q_norm is not None:
        return None
    fused = sglang_kernel("attention.rope", "apply_rope_inplace_with_kvcache")
    return partial(
        fused, a.query, a.key, a.value, *caches, a.cos_sin_cache, a.positions, a.slot_mapping, is_neox=a.is_neox
    )


def vllm(op: str, a: SimpleNamespace) -> Thunk | None:
    ops = vllm_ops()
    steps: list[Thunk] = []
    if "rope" in op:
        query, key, table = a.query.flatten(1), a.key.flatten(1), _narrowed(a.cos_sin_cache, a.query.dtype)
        if op == "mrope":
            mrope = import_module("vllm.model_executor.layers.rotary_embedding.mrope").triton_mrope
            sizes = list(a.sections), a.head_size, table.shape[1]
            return lambda: mrope(query, key, *table[a.positions].chunk(2, dim=-1), *sizes, False, a.is_neox)
        if getattr(a, "q_norm", None) is None:
            steps.append(partial(ops._C.rotary_embedding, a.positions, query, key, a.head_size, table, a.is_neox))
        else:
            qkv = query.as_strided((len(query), query.stride(0)), query.stride())
            counts = a.query.shape[1], a.key.shape[1], a.value.shape[1], a.head_size, a.eps
            steps.append(
                partial(ops._C.fused_qk_norm_rope, qkv, *counts, a.q_norm, a.k_norm, table, a.is_neox, a.positions)
            )
    if "write" in op:
        caches = [as_nhd(cache, a.layout) for cache in (a.key_cache, a.value_cache)]
        one = torch.ones(1, device="cuda")
        scales = ("auto", one, one) if a.k_scale is None else ("fp8", a.k_scale, a.v_scale)
        steps.append(
            partial(ops._C_cache_ops.reshape_and_cache_flash, a.key, a.value, *caches, a.slot_mapping, *scales)
        )
    return in_turn(*steps)


def flashinfer(op: str, a: SimpleNamespace) -> Thunk | None:
    library = import_module("flashinfer")
    if op == "rope":
        rotate = library.apply_rope_with_cos_sin_cache_inplace
        return partial(
            rotate, a.positions, a.query.flatten(1), a.key.flatten(1), a.head_size, a.cos_sin_cache, a.is_neox
        )
    if op == "kv_cache_write" and a.k_scale is None:
        block_size = a.key_cache.shape[1 if a.layout == "NHD" else 2]
        bounds = torch.arange(len(a.key) + 1, dtype=torch.int32, device="cuda")
        blocks, rows = (a.slot_mapping // block_size).int(), (a.slot_mapping % block_size).int()
        caches = a.key_cache, a.value_cache
        return partial(
            library.append_paged_kv_cache, a.key, a.value, bounds[:-1], rows, caches, blocks, bounds, rows + 1, a.layout
        )
    return None


@cache
def _narrowed(table: Tensor, dtype: torch.dtype) -> Tensor:
    return table.to(dtype)


PEERS: dict[str, list[Peer]] = {"SGLang": [sglang], "FlashInfer": [flashinfer], "vLLM": [vllm]}
