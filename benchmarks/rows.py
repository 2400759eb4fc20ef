"""The calls that are timed on a GPU."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import accumulate
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from benchmarks.peers import PEERS, Peer
from opreg import PagedBatch, RotaryEmbedding
from opreg.core.spec import Arguments
from opreg.runtime.comparison import bits
from opreg_reference.kv_cache import as_nhd

BLOCK_SIZE, CACHE_BLOCKS = 16, 65536
E4M3 = torch.float8_e4m3fn


@dataclass(frozen=True)
class Row:
    name: str
    op: str
    make: Callable[[], Arguments]  # one set of random inputs
    moved_bytes: int  # the least that a kernel must read and write
    outputs: Callable[[SimpleNamespace, Callable[[], Any]], list[Tensor]]  # makes the call, on these arguments
    peers: Mapping[str, Sequence[Peer]] = field(default_factory=lambda: PEERS)
    follows_a_product: bool = False  # as in a model; otherwise a kernel overlaps the launch of its next call


def _attended(a: SimpleNamespace, call: Callable[[], Any]) -> list[Tensor]:
    return [call().clone()]


def _rotated(a: SimpleNamespace, call: Callable[[], Any]) -> list[Tensor]:
    result = call()
    query, key = result if isinstance(result, tuple) else (a.query, a.key)
    return [query.reshape(a.query.shape), key.reshape(a.key.shape)]


def _stored(a: SimpleNamespace, call: Callable[[], Any]) -> list[Tensor]:
    """All rows share their caches, so the slots are cleared first."""
    caches = [as_nhd(cache, a.layout) for cache in (a.key_cache, a.value_cache)]
    slots = a.slot_mapping // caches[0].shape[1], a.slot_mapping % caches[0].shape[1]
    for each in caches:
        bits(each)[slots] = 0
    call()
    return [bits(cache)[slots].view(cache.dtype) for cache in caches] + ([a.query] if hasattr(a, "query") else [])


@dataclass(frozen=True)
class Model:
    query_heads: int = 32
    kv_heads: int = 8
    head_size: int = 128
    rotary_dim: int | None = None
    is_neox: bool = True
    sections: tuple[int, ...] | None = None
    max_position: int = 131072
    soft_cap: float | None = None
    dtype: torch.dtype = torch.bfloat16

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=self.dtype, device="cuda")


LLAMA = Model()
DEEPSEEK = Model(128, 1, 64, is_neox=False)
QWEN = Model(28, 4, sections=(16, 24, 24), max_position=32768)
GEMMA_27B, GEMMA_9B = Model(32, 16, soft_cap=50.0), Model(16, 8, 256, soft_cap=50.0)


@cache
def table(rotary_dim: int, max_position: int) -> Tensor:
    return RotaryEmbedding(rotary_dim, rotary_dim, max_position, 500000).cuda().cos_sin_cache


@cache
def _caches(heads: int, head_size: int, dtype: torch.dtype, layout: str) -> tuple[Tensor, ...]:
    middle = (BLOCK_SIZE, heads) if layout == "NHD" else (heads, BLOCK_SIZE)
    return torch.zeros(2, CACHE_BLOCKS, *middle, head_size, dtype=dtype, device="cuda").unbind()


def preamble(
    op: str,
    name: str,
    model: Model,
    tokens: int,
    stored: torch.dtype | None = None,
    layout: str = "NHD",
    norms: bool = False,
) -> Row:
    size, rotary_dim = model.head_size, model.rotary_dim or model.head_size
    rotates, writes = "rope" in op, "write" in op

    def make() -> Arguments:
        heads = [model.query_heads, model.kv_heads, model.kv_heads]
        query, key, value = model.normal(tokens, sum(heads), size).split(heads, dim=1)
        arguments: Arguments = {"key": key}
        if rotates:
            positions = torch.randint(model.max_position, (3, tokens) if model.sections else (tokens,), device="cuda")
            arguments |= {"positions": positions, "query": query, "head_size": size, "is_neox": model.is_neox}
            arguments["cos_sin_cache"] = table(rotary_dim, model.max_position)
            arguments |= {"sections": model.sections} if model.sections else {}
        if not writes:
            return arguments | {"inplace": True}
        key_cache, value_cache = _caches(model.kv_heads, size, stored or model.dtype, layout)
        slots = torch.randperm(CACHE_BLOCKS * BLOCK_SIZE - 1, device="cuda")[:tokens] + 1  # SGLang skips slot 0
        arguments |= {"value": value, "key_cache": key_cache, "value_cache": value_cache, "slot_mapping": slots}
        arguments |= {name: torch.full((1,), 0.3, device="cuda") for name in ("k_scale", "v_scale") if stored}
        return arguments | {"layout": layout} | {name: model.normal(size) for name in ("q_norm", "k_norm") if norms}

    turned_heads = model.query_heads + (0 if writes else model.kv_heads)
    turning = rotates * (turned_heads * rotary_dim * 4 + rotary_dim * 4)
    writing = writes * 2 * model.kv_heads * size * (2 + (stored or model.dtype).itemsize)
    return Row(f"{name} T={tokens}", op, make, tokens * (turning + writing), _stored if writes else _rotated)


def _paged(
    name: str,
    model: Model,
    keys: Sequence[int],
    queries: Sequence[int] = (),
    stored: torch.dtype | None = None,
    **options: Any,
) -> Row:
    blocks = [-(-length // BLOCK_SIZE) for length in keys]
    tokens = sum(queries) or len(keys)

    def make() -> Arguments:
        indices = partial(torch.tensor, dtype=torch.int32, device="cuda")
        shuffled = torch.randperm(sum(blocks), dtype=torch.int32, device="cuda").split(blocks)
        block_table = torch.nn.utils.rnn.pad_sequence(list(shuffled), batch_first=True)
        bounds = indices(list(accumulate(queries, initial=0))) if queries else None
        caches = model.normal(2, sum(blocks), BLOCK_SIZE, model.kv_heads, model.head_size).to(stored or model.dtype)
        return {
            "query": model.normal(tokens, model.query_heads, model.head_size),
            "key_cache": caches[0],
            "value_cache": caches[1],
            "batch": PagedBatch(
                block_table, indices(keys), bounds, max_q_len=max(queries, default=1), max_kv_len=max(keys)
            ),
            "soft_cap": model.soft_cap,
        } | options

    read = sum(keys) if queries else sum(min(length, options.get("window", length)) for length in keys)
    lanes = 2 * read * model.kv_heads * (stored or model.dtype).itemsize + 4 * tokens * model.query_heads
    return Row(f"paged {name}", "paged_attention", make, lanes * model.head_size, _attended)


def _single(heads: int, head_size: int, queries: int, keys: int) -> Row:
    def make() -> Arguments:
        normal = Model(dtype=torch.float16).normal
        key, value = normal(2, keys, heads, head_size)
        query = normal(queries, heads, head_size).squeeze(0)
        return {"query": query, "key": key, "value": value, "soft_cap": 30.0}

    name = f"single H={heads} D={head_size} {queries}x{keys}"
    return Row(name, "attention", make, 4 * (queries + keys) * heads * head_size, _attended)


_TOKENS = (1, 64, 1024, 16384)
_ROPE, _WRITE, _BOTH = (partial(preamble, op) for op in ("rope", "kv_cache_write", "rope_kv_write"))
_PAGED_SHAPES = {
    "decode 1x32768": ([32768], []),
    "decode 8x1024": ([1024] * 8, []),
    "decode 64x4096": ([4096] * 64, []),
    "decode skewed": ([32768, *(256 + 61 * i for i in range(63))], []),
    "prefill 4x4096": ([4096] * 4, [4096] * 4),
    "mixed": ([8192] + [2048] * 48, [2048] + [1] * 48),
}

SUITES = {
    "preamble": [
        *(_ROPE("rope llama8b", LLAMA, tokens) for tokens in _TOKENS),
        *(_ROPE("rope deepseek", DEEPSEEK, tokens) for tokens in _TOKENS),
        *(preamble("mrope", "mrope qwen2vl7b", QWEN, tokens) for tokens in (11, 1024, 8192)),
        *(_WRITE("kv_write bf16", LLAMA, tokens) for tokens in _TOKENS),
        *(_WRITE("kv_write fp8", LLAMA, tokens, E4M3) for tokens in _TOKENS),
        *(_BOTH("rope+kv_write llama8b", LLAMA, tokens) for tokens in _TOKENS),
    ],
    "preamble-more": [
        *(_ROPE("rope llama8b", LLAMA, tokens) for tokens in (7, 300, 5000)),
        *(_BOTH("rope+kv_write llama8b", LLAMA, tokens) for tokens in (7, 300, 5000)),
        *(_ROPE(f"rope D={size}", replace(LLAMA, head_size=size), 1024) for size in (64, 96, 256)),
        _ROPE("rope 64 of 128 lanes", replace(LLAMA, rotary_dim=64), 1024),
        _ROPE("rope float16", replace(LLAMA, dtype=torch.float16), 1024),
        _WRITE("kv_write HND", LLAMA, 1024, layout="HND"),
        *(_BOTH("norm+rope+kv_write", LLAMA, tokens, norms=True) for tokens in (7, 300, 5000)),
    ],
    "attention": [
        *(
            _paged(f"{name} {shape}", model, *lengths)
            for name, model in (("gemma27b", GEMMA_27B), ("gemma9b", GEMMA_9B), ("llama8b", LLAMA))
            for shape, lengths in _PAGED_SHAPES.items()
        ),
        *(
            _single(heads, size, queries, keys)
            for size in (128, 256)
            for heads, queries, keys in ((4, 1, 33001), (32, 1, 33001), (32, 1, 729), (32, 987, 31111))
        ),
    ],
    "attention-more": [
        _paged("llama8b decode 13x1777", LLAMA, [1777] * 13),
        _paged("llama8b prefill 3x3001", LLAMA, [3001] * 3, [3001] * 3),
        _paged("group of 7 decode 32x2048", Model(28, 4), [2048] * 32),
        _paged("group of 7 prefill 4x4096", Model(28, 4), [4096] * 4, [4096] * 4),
        _paged("window 4096 decode 16x16384", LLAMA, [16384] * 16, window=4096),
        _paged("window 4096 prefill 1x16384", LLAMA, [16384], [16384], window=4096),
        _paged("float8 decode 64x4096", LLAMA, [4096] * 64, stored=E4M3),
        _paged("llama8b decode 1x33000", LLAMA, [33000]),
        _paged("llama8b decode 1x330000", LLAMA, [330000]),
    ],
}
