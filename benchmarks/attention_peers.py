"""The peers' attention kernels. A peer is as in `benchmarks.peers`."""

from functools import cache, lru_cache, partial
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.peers import Peer, vllm_ops
from opreg import PagedBatch
from opreg.tuning.timing import Thunk

FLASHMLA_BLOCK_SIZE = 64


def fa3(op: str, a: SimpleNamespace, planned: bool = False, with_lse: bool = False) -> Thunk | None:
    """FlashAttention-3 as vLLM ships it. vLLM makes the plan once a step, for all layers."""
    inputs = _fa3_paged(a) if op == "paged_attention" else _fa3_packed(a)
    if inputs is None:
        return None
    library = _library("_vllm_fa3_C", "fwd", "vllm.vllm_flash_attn")
    forward = library.fwd.default
    arguments: dict[str, Any] = dict.fromkeys(argument.name for argument in forward._schema.arguments)
    arguments |= inputs | {
        "softmax_scale": _scale(a),
        "is_causal": a.causal,
        "window_size_left": a.window - 1 if a.window else -1,
        "window_size_right": 0 if a.window else -1,
        "softcap": a.soft_cap or 0.0,
        "s_aux": a.sinks,
        "is_rotary_interleaved": True,
        "num_splits": 0,
        "sm_margin": 0,
        "cp_world_size": 1,
        "cp_rank": 0,
    }
    if planned:
        arguments["scheduler_metadata"] = _fa3_plan(library, SimpleNamespace(**arguments))
    return lambda: forward(*arguments.values())[slice(2) if with_lse else 0]


def _fa3_paged(a: SimpleNamespace) -> dict[str, Any] | None:
    inputs = {
        "q": a.query,
        "k": a.key_cache,
        "v": a.value_cache,
        "cu_seqlens_q": _query_bounds(a.batch),
        "seqused_k": a.batch.kv_lens,
        "max_seqlen_q": a.batch.max_q_len,
        "max_seqlen_k": a.batch.max_kv_len,
        "page_table": a.batch.block_table,
    }
    is_float8 = a.key_cache.itemsize == 1
    if _is_latent(a):  # it takes the latent's part of the query apart from the rotary part
        size = a.value_cache.shape[-1]
        parts = {"q_v": a.query[..., :size], "q": a.query[..., size:], "k": a.key_cache[..., size:]}
        return None if is_float8 else inputs | parts
    if is_float8:  # it needs a float8 query, whose making is not counted. The rows' scales are all 1
        ones = torch.ones(len(a.batch.kv_lens), a.key_cache.shape[2], device=a.query.device)
        inputs |= {"q": a.query.to(a.key_cache.dtype), "q_descale": ones, "k_descale": ones, "v_descale": ones}
    return inputs


def _fa3_packed(a: SimpleNamespace) -> dict[str, Any]:
    sequences, tokens = a.query.shape[:2]
    bounds = tokens * torch.arange(sequences + 1, dtype=torch.int32, device=a.query.device)
    rows = {"q": a.query.flatten(0, 1), "k": a.key.flatten(0, 1), "v": a.value.flatten(0, 1)}
    return rows | {"cu_seqlens_q": bounds, "cu_seqlens_k": bounds, "max_seqlen_q": tokens, "max_seqlen_k": tokens}


def _fa3_plan(library: Any, call: SimpleNamespace) -> Any:
    """`call` has the arguments of `fwd`."""
    is_paged = call.page_table is not None
    return library.get_scheduler_metadata(
        len(call.cu_seqlens_q) - 1,
        call.max_seqlen_q,
        call.max_seqlen_k,
        call.q.shape[-2],
        call.k.shape[-2],
        call.q.shape[-1],
        call.v.shape[-1],
        call.q.dtype,
        call.seqused_k if is_paged else call.cu_seqlens_k.diff(),
        call.cu_seqlens_q,
        call.cu_seqlens_k,
        None,  # cu_seqlens_k_new
        None,  # seqused_q
        None,  # leftpad_k
        call.k.shape[1] if is_paged else None,
        0,  # max_seqlen_k_new
        call.is_causal,
        call.window_size_left,
        call.window_size_right,
        call.softcap > 0,
        call.num_splits,
        None,  # pack_gqa
        call.sm_margin,
    )


def vllm_triton(op: str, a: SimpleNamespace, segments: int) -> Thunk:
    """vLLM's Triton kernel, which takes any head size. A small batch of decodes splits its keys into `segments`."""
    attend = import_module("vllm.v1.attention.ops.triton_unified_attention").unified_attention
    batch, out, threshold = a.batch, torch.empty_like(a.query), 128 // a.key_cache.shape[2]
    partials = threshold, a.query.shape[1], segments
    sums = [a.query.new_empty(*partials, *size, dtype=torch.float32) for size in (a.query.shape[2:], (), ())]
    lengths = _query_bounds(batch), batch.max_q_len, batch.kv_lens, batch.max_kv_len
    scoring = _scale(a), True, (a.window - 1, 0) if a.window else (-1, -1), batch.block_table, a.soft_cap or 0

    def call() -> Tensor:
        attend(a.query, a.key_cache, a.value_cache, out, *lengths, *scoring, *[None] * 3, threshold, segments, *sums)
        return out

    return call


def flashmla(op: str, a: SimpleNamespace) -> Thunk | None:
    """FlashMLA's dense decode as vLLM ships it. It needs as many queries in each sequence."""
    sequences, queries = len(a.batch.kv_lens), a.batch.max_q_len
    is_even = sequences * queries == len(a.query)
    if not is_even or a.key_cache.shape[1] != FLASHMLA_BLOCK_SIZE or a.key_cache.itemsize == 1:
        return None
    decode = partial(
        _library("_flashmla_C", "dense_decode_fwd", "vllm._flashmla_C").dense_decode_fwd,
        a.query.unflatten(0, (sequences, queries)),
        a.key_cache,
        a.value_cache.shape[-1],
        a.batch.kv_lens,
        a.batch.block_table,
        _scale(a),
        queries > 1,  # causal
    )
    _, _, schedule, splits = decode(None, None, None)  # a call without a plan returns one
    return lambda: decode(schedule, splits, None)[0]


def sdpa(kernel: SDPBackend, op: str, a: SimpleNamespace) -> Thunk | None:
    query, key, value = (x.transpose(1, 2) for x in (a.query, a.key, a.value))
    if kernel == SDPBackend.FLASH_ATTENTION and key.shape != value.shape:
        return None

    def attend() -> Tensor:
        with sdpa_kernel(kernel):
            output = torch.nn.functional.scaled_dot_product_attention(
                query, key, value, is_causal=a.causal, scale=a.scale, enable_gqa=query.shape[1] != key.shape[1]
            )
        return output.transpose(1, 2)

    return attend


def flashinfer_single(kernel: str, op: str, a: SimpleNamespace) -> Thunk | None:
    """`kernel` is "fa2", "fa3" or "decode"."""
    library = import_module("flashinfer")
    if kernel == "decode":
        decode = partial(library.single_decode_with_kv_cache, a.query, a.key, a.value, logits_soft_cap=a.soft_cap)
        return decode if a.query.dim() == 2 else None
    query = a.query.view(-1, *a.query.shape[-2:])
    return partial(
        library.single_prefill_with_kv_cache, query, a.key, a.value, logits_soft_cap=a.soft_cap, backend=kernel
    )


def flashinfer_paged(kernel: str, op: str, a: SimpleNamespace) -> Thunk | None:
    """`kernel` is "fa2" or "fa3"."""
    if kernel == "fa3" and (a.window or a.key_cache.dtype != a.query.dtype):
        return None
    _, block_size, kv_heads, head_size = a.key_cache.shape
    wrapper = _flashinfer_plan(
        kernel,
        a.batch,
        (a.query.shape[1], kv_heads, head_size, block_size),
        causal=a.causal,
        window_left=a.window - 1 if a.window else -1,
        logits_soft_cap=a.soft_cap,
        q_data_type=a.query.dtype,
        kv_data_type=a.key_cache.dtype,
    )
    return partial(wrapper.run, a.query, (a.key_cache, a.value_cache), out=torch.empty_like(a.query))


@lru_cache(maxsize=2)  # a row's sets of inputs share their batch, as a model's layers do
def _flashinfer_plan(kernel: str, batch: PagedBatch, sizes: tuple[int, ...], **options: Any) -> Any:
    library = import_module("flashinfer")
    block_size, lengths, table = sizes[-1], batch.kv_lens, batch.block_table
    is_used = torch.arange(table.shape[1], device=table.device) * block_size < lengths[:, None]
    block_bounds = torch.nn.functional.pad(is_used.sum(dim=1).cumsum(0), (1, 0)).int()
    wrapper = library.BatchPrefillWithPagedKVCacheWrapper(_workspace(), "NHD", backend=kernel)
    wrapper.plan(_query_bounds(batch), block_bounds, table[is_used], (lengths - 1) % block_size + 1, *sizes, **options)
    return wrapper


def vllm_merge(op: str, a: SimpleNamespace) -> Thunk:
    merge = vllm_ops()._C.merge_attn_states
    lse_a, lse_b = a.lse_a.T.contiguous(), a.lse_b.T.contiguous()

    def merged() -> tuple[Tensor, Tensor]:
        out, lse = torch.empty_like(a.out_a), torch.empty_like(lse_a)
        merge(out, lse, a.out_a, lse_a, a.out_b, lse_b, None, None)
        return out, lse.T

    return merged


def _library(namespace: str, op: str, module: str) -> Any:
    """`torch.ops.NAMESPACE`, which importing `module` fills."""
    library = getattr(torch.ops, namespace)
    if not hasattr(library, op):
        import_module(module)
    if not hasattr(library, op):
        raise ImportError(f"{module} does not provide torch.ops.{namespace}.{op}")
    return library


def _is_latent(a: SimpleNamespace) -> bool:
    return bool(a.value_cache.data_ptr() == a.key_cache.data_ptr())


def _scale(a: SimpleNamespace) -> float:
    return float(a.scale or a.query.shape[-1] ** -0.5)


def _query_bounds(batch: PagedBatch) -> Tensor:
    if batch.cu_seqlens_q is not None:
        return batch.cu_seqlens_q
    return torch.arange(len(batch.kv_lens) + 1, dtype=torch.int32, device=batch.kv_lens.device)


@cache
def _workspace() -> Tensor:
    return torch.empty(2**28, dtype=torch.uint8, device="cuda")


# A peer with several kernels is credited with its fastest.
Peers = dict[str, list[Peer]]
FA3: Peers = {"FA3": [fa3, partial(fa3, planned=True)]}
FLASHMLA: Peers = {"FlashMLA": [flashmla]}
VLLM_TRITON: Peers = {"vLLM": [partial(vllm_triton, segments=segments) for segments in (16, 64)]}
FLASHINFER_PAGED: Peers = {"FlashInfer": [partial(flashinfer_paged, kernel) for kernel in ("fa2", "fa3")]}
FLASHINFER_SINGLE: Peers = {"FlashInfer": [partial(flashinfer_single, kernel) for kernel in ("fa2", "fa3", "decode")]}
SDPA: Peers = {"cuDNN": [partial(sdpa, SDPBackend.CUDNN_ATTENTION)], "FA2": [partial(sdpa, SDPBackend.FLASH_ATTENTION)]}
