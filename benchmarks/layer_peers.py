"""The peers' norms, gates and MLA cache writes. A peer is as in `benchmarks.peers`."""

from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.peers import Peer, in_turn, sglang_kernel, vllm_ops
from opreg.tuning.timing import Thunk


def sglang(op: str, a: SimpleNamespace) -> Thunk | None:
    if op == "rms_norm":
        return partial(sglang_kernel("layernorm.norm", "rmsnorm"), a.x, a.weight, a.out, a.eps)
    if op == "add_rms_norm":
        return partial(sglang_kernel("layernorm.norm", "fused_add_rmsnorm"), a.x, a.residual, a.weight, a.eps)
    if op == "act_and_mul":
        return partial(sglang_kernel("activation.activation", f"{a.activation}_and_mul"), a.x, a.out)
    store = sglang_kernel("kvcache.set_mla_kv_buffer", "set_mla_kv_buffer")
    write = partial(store, a.cache.flatten(0, 1), a.slot_mapping, a.latent, a.key_pe)
    if op == "mla_cache_write":
        return write
    rows = a.query_pe, a.key_pe[:, None], a.cos_sin_cache, a.positions
    return in_turn(partial(sglang_kernel("attention.rope", "apply_rope_inplace"), *rows, is_neox=a.is_neox), write)


def vllm(op: str, a: SimpleNamespace) -> Thunk | None:
    ops = vllm_ops()
    if op == "rms_norm":
        return partial(ops._C.rms_norm, a.out, a.x, a.weight, a.eps)
    if op == "add_rms_norm":
        return partial(ops._C.fused_add_rms_norm, a.x, a.residual, a.weight, a.eps)
    if op == "act_and_mul":
        return partial(getattr(ops._C, f"{a.activation}_and_mul"), a.out, a.x)
    scale = "auto", a.cache.new_ones((), dtype=torch.float32)
    write = partial(ops._C_cache_ops.concat_and_cache_mla, a.latent, a.key_pe, a.cache, a.slot_mapping, *scale)
    if op == "mla_cache_write":
        return write
    rows = a.query_pe, a.key_pe[:, None], a.key_pe.shape[1], a.cos_sin_cache.to(a.key_pe.dtype), a.is_neox
    return in_turn(partial(ops._C.rotary_embedding, a.positions, *rows), write)


def flashinfer(op: str, a: SimpleNamespace) -> Thunk | None:
    library = import_module("flashinfer")
    if op == "rms_norm":
        return partial(library.rmsnorm, a.x, a.weight, a.eps, a.out)
    if op == "add_rms_norm":
        return partial(library.fused_add_rmsnorm, a.x, a.residual, a.weight, a.eps)
    return partial(getattr(library, f"{a.activation}_and_mul"), a.x, a.out) if op == "act_and_mul" else None


def inductor(op: str, a: SimpleNamespace) -> Thunk | None:
    """Plain torch under `torch.compile`, for this one shape. It returns its results, which spares it a copy."""
    if op == "rms_norm":
        return _holding(_compiled(_norm, a.x.shape), a.x, a.weight, a.eps)
    if op == "add_rms_norm":
        return _holding(_compiled(_add_norm, a.x.shape), a.x, a.residual, a.weight, a.eps)
    return _holding(_compiled(_gate, a.x.shape), a.x, a.activation) if op == "act_and_mul" else None


def _holding(function: Callable[..., object], *arguments: object) -> Thunk:
    """The call holds its last result. Otherwise all sets would write to one buffer, which can stay in L2."""
    held = None

    def call() -> object:
        nonlocal held
        held = function(*arguments)
        return held

    return call


def _norm(x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor]:
    return (functional.rms_norm(x, weight.shape, weight, eps),)


def _add_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    summed = x + residual
    return _norm(summed, weight.to(summed.dtype), eps)[0].to(x.dtype), summed


def _gate(x: Tensor, activation: str) -> tuple[Tensor]:
    gate, up = x.chunk(2, dim=-1)
    return ((functional.silu(gate) if activation == "silu" else functional.gelu(gate, approximate="tanh")) * up,)


@cache
def _compiled(function: Callable[..., Any], shape: torch.Size) -> Callable[..., Any]:
    torch.compiler.reset()  # or the ninth shape would run uncompiled
    return torch.compile(function, dynamic=False, fullgraph=True)


PEERS: dict[str, list[Peer]] = {
    "SGLang": [sglang],
    "FlashInfer": [flashinfer],
    "vLLM": [vllm],
    "torch.compile": [inductor],
}
