"""The peers' kernels, each called as its own server calls it.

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
    if "attention" in op or ("write" in op and (a.layout != "NHD" or a.k_scale is not None)):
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
    if "attention" in op:
        return None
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


def fa3(op: str, a: SimpleNamespace) -> Thunk | None:
    """FlashAttention-3 as vLLM ships it."""
    if op != "paged_attention" or a.key_cache.dtype != a.query.dtype:
        return None
    if not hasattr(torch.ops._vllm_fa3_C, "fwd"):
        import_module("vllm.vllm_flash_attn")
    forward = torch.ops._vllm_fa3_C.fwd.default
    arguments = dict.fromkeys(argument.name for argument in forward._schema.arguments) | {
        "q": a.query,
        "k": a.key_cache,
        "v": a.value_cache,
        "cu_seqlens_q": _query_bounds(a),
        "seqused_k": a.batch.kv_lens,
        "max_seqlen_q": a.batch.max_q_len,
        "max_seqlen_k": a.batch.max_kv_len,
        "page_table": a.batch.block_table,
        "softmax_scale": a.query.shape[-1] ** -0.5,
        "is_causal": True,
        "window_size_left": a.window - 1 if a.window else -1,
        "window_size_right": 0 if a.window else -1,
        "softcap": a.soft_cap or 0.0,
        "is_rotary_interleaved": True,
        "num_splits": 0,
        "sm_margin": 0,
        "cp_world_size": 1,
        "cp_rank": 0,
    }
    return lambda: forward(*arguments.values())[0]


def flashinfer(kernel: str, op: str, a: SimpleNamespace) -> Thunk | None:
    """`kernel` is "fa2", "fa3" or "decode"; the first also stands for the kernels besides attention."""
    library = import_module("flashinfer")
    if op == "attention":
        if kernel == "decode":
            decode = partial(library.single_decode_with_kv_cache, a.query, a.key, a.value, logits_soft_cap=a.soft_cap)
            return decode if a.query.dim() == 2 else None
        query = a.query.view(-1, *a.query.shape[-2:])
        prefill = partial(
            library.single_prefill_with_kv_cache, query, a.key, a.value, logits_soft_cap=a.soft_cap, backend=kernel
        )
        return lambda: prefill().view(a.query.shape)
    if op == "paged_attention":
        is_plain = a.window is None and a.key_cache.dtype == a.query.dtype
        return _planned(library, kernel, a) if kernel == "fa2" or (kernel == "fa3" and is_plain) else None
    if kernel == "fa2" and op == "rope":
        rotate = library.apply_rope_with_cos_sin_cache_inplace
        return partial(
            rotate, a.positions, a.query.flatten(1), a.key.flatten(1), a.head_size, a.cos_sin_cache, a.is_neox
        )
    if kernel == "fa2" and op == "kv_cache_write" and a.k_scale is None:
        block_size = a.key_cache.shape[1 if a.layout == "NHD" else 2]
        bounds = torch.arange(len(a.key) + 1, dtype=torch.int32, device="cuda")
        blocks, rows = (a.slot_mapping // block_size).int(), (a.slot_mapping % block_size).int()
        caches = a.key_cache, a.value_cache
        return partial(
            library.append_paged_kv_cache, a.key, a.value, bounds[:-1], rows, caches, blocks, bounds, rows + 1, a.layout
        )
    return None


def _planned(library: Any, kernel: str, a: SimpleNamespace) -> Thunk:
    (_, block_size, kv_heads, head_size), lengths, table = (a.key_cache.shape, a.batch.kv_lens, a.batch.block_table)
    is_used = torch.arange(table.shape[1], device="cuda") * block_size < lengths[:, None]
    wrapper = library.BatchPrefillWithPagedKVCacheWrapper(_workspace(), "NHD", backend=kernel)
    wrapper.plan(
        _query_bounds(a),
        torch.nn.functional.pad(is_used.sum(dim=1).cumsum(0), (1, 0)).int(),
        table[is_used],
        (lengths - 1) % block_size + 1,
        a.query.shape[1],
        kv_heads,
        head_size,
        block_size,
        causal=True,
        window_left=a.window - 1 if a.window else -1,
        logits_soft_cap=a.soft_cap,
        q_data_type=a.query.dtype,
        kv_data_type=a.key_cache.dtype,
    )
    return partial(wrapper.run, a.query, (a.key_cache, a.value_cache), out=torch.empty_like(a.query))


def _query_bounds(a: SimpleNamespace) -> Tensor:
    bounds: Tensor | None = a.batch.cu_seqlens_q
    return torch.arange(len(a.query) + 1, dtype=torch.int32, device="cuda") if bounds is None else bounds


@cache
def _narrowed(table: Tensor, dtype: torch.dtype) -> Tensor:
    return table.to(dtype)


@cache
def _workspace() -> Tensor:
    return torch.empty(2**28, dtype=torch.uint8, device="cuda")


# A peer with several kernels is credited with its fastest.
PEERS: dict[str, list[Peer]] = {
    "SGLang": [sglang],
    "FlashInfer": [partial(flashinfer, kernel) for kernel in ("fa2", "fa3", "decode")],
    "vLLM": [vllm],
    "FA3": [fa3],
}
