"""What a timed row is, and the rows for RoPE and the cache writes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from benchmarks.peers import PEERS, Peer
from opreg import RotaryEmbedding, Tolerance, empty_kv_cache
from opreg.core.spec import Arguments
from opreg.kit import KvFormat, codings
from opreg.runtime.dispatch.comparison import bits
from opreg_reference.kv_cache import parts_of

BLOCK_SIZE, CACHE_BLOCKS = 16, 65536
E4M3 = torch.float8_e4m3fn
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"  # the CPU serves the tests
TOLERANCE = Tolerance(rtol=2**-6)  # the peers' tables are rounded to 16 bits


@dataclass(frozen=True)
class Row:
    name: str
    op: str
    make: Callable[[], Arguments]  # one set of random inputs
    moved_bytes: int  # the least that a kernel must read and write
    outputs: Callable[[SimpleNamespace, Callable[[], Any]], list[Tensor]]  # makes the call, on these arguments
    peers: Mapping[str, Sequence[Peer]] = field(default_factory=lambda: PEERS)
    follows_a_product: bool = False  # as in a model; otherwise a kernel overlaps the launch of its next call
    flops: int = 0
    kind: str = ""  # the rows of one kind get a summary of their own
    most_sets: int = 64  # of inputs, for a row that holds much more memory than it reads
    layers: int = 0  # the calls of one step, if what the first plans for all should count once for so many
    tolerance: Tolerance = TOLERANCE
    peer_tolerance: Tolerance = TOLERANCE
    # For a call that changes no input: the reference's `outputs`, computed more cheaply than by the whole call.
    expected: Callable[[SimpleNamespace], list[Tensor]] | None = None
    # Gives arguments to replace. Each backend is then compared with itself on that call, instead of with peers.
    baseline: Callable[[SimpleNamespace], Mapping[str, Any]] | None = None


def _rotated(a: SimpleNamespace, call: Callable[[], Any]) -> list[Tensor]:
    result = call()
    query, key = result if isinstance(result, tuple) else (a.query, a.key)
    return [query.reshape(a.query.shape), key.reshape(a.key.shape)]


def _stored(a: SimpleNamespace, call: Callable[[], Any]) -> list[Tensor]:
    """All rows share their caches, so the slots are cleared first."""
    pairs = zip((a.key_cache, a.value_cache), codings(a.kv_format), strict=True)
    parts = [part for cache, coding in pairs for part in parts_of(cache, a.layout, coding)]
    slots = a.slot_mapping // parts[0].shape[1], a.slot_mapping % parts[0].shape[1]
    for each in parts:
        bits(each)[slots] = 0
    call()
    return [bits(part)[slots].view(part.dtype) for part in parts] + ([a.query] if hasattr(a, "query") else [])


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
    value_size: int | None = None  # if it is not `head_size`
    window: int | None = None
    has_sinks: bool = False
    scale: float | None = None

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=self.dtype, device=DEVICE)


LLAMA = Model()
DEEPSEEK = Model(128, 1, 64, is_neox=False)
QWEN = Model(28, 4, sections=(16, 24, 24), max_position=32768)
GEMMA_27B, GEMMA_9B = Model(32, 16, soft_cap=50.0), Model(16, 8, 256, soft_cap=50.0)


@cache
def table(rotary_dim: int, max_position: int) -> Tensor:
    return RotaryEmbedding(rotary_dim, rotary_dim, max_position, 500000).to(DEVICE).cos_sin_cache


@cache
def _caches(heads: int, head_size: int, **storage: Any) -> tuple[Tensor, Tensor]:
    return empty_kv_cache(CACHE_BLOCKS, BLOCK_SIZE, heads, head_size, **storage, device=DEVICE)


def stored_bytes(sizes: tuple[int, int], itemsize: int, kv_format: KvFormat | None) -> int:
    """Of one head's key and value."""
    pairs = zip(sizes, codings(kv_format), strict=True)
    return sum(coding.row_bytes(size) if coding else size * itemsize for size, coding in pairs)


def preamble(
    op: str,
    name: str,
    model: Model,
    tokens: int,
    stored: torch.dtype | None = None,
    layout: str = "NHD",
    norms: bool = False,
    kv_format: KvFormat | None = None,
) -> Row:
    size, rotary_dim = model.head_size, model.rotary_dim or model.head_size
    rotates, writes = "rope" in op, "write" in op

    def make() -> Arguments:
        heads = [model.query_heads, model.kv_heads, model.kv_heads]
        query, key, value = model.normal(tokens, sum(heads), size).split(heads, dim=1)
        arguments: Arguments = {"key": key}
        if rotates:
            positions = torch.randint(model.max_position, (3, tokens) if model.sections else (tokens,), device=DEVICE)
            arguments |= {"positions": positions, "query": query, "head_size": size, "is_neox": model.is_neox}
            arguments["cos_sin_cache"] = table(rotary_dim, model.max_position)
            arguments |= {"sections": model.sections} if model.sections else {}
        if not writes:
            return arguments | {"inplace": True}
        key_cache, value_cache = _caches(
            model.kv_heads, size, dtype=stored or model.dtype, layout=layout, kv_format=kv_format
        )
        slots = torch.randperm(CACHE_BLOCKS * BLOCK_SIZE - 1, device=DEVICE)[:tokens] + 1  # SGLang skips slot 0
        arguments |= {"value": value, "key_cache": key_cache, "value_cache": value_cache, "slot_mapping": slots}
        arguments |= {name: torch.full((1,), 0.3, device=DEVICE) for name in ("k_scale", "v_scale") if stored}
        arguments |= {"layout": layout, "kv_format": kv_format}
        return arguments | {name: model.normal(size) for name in ("q_norm", "k_norm") if norms}

    turned_heads = model.query_heads + (0 if writes else model.kv_heads)
    turning = rotates * (turned_heads * rotary_dim * 4 + rotary_dim * 4)
    writing = (
        writes * model.kv_heads * (4 * size + stored_bytes((size, size), (stored or model.dtype).itemsize, kv_format))
    )
    return Row(f"{name} T={tokens}", op, make, tokens * (turning + writing), _stored if writes else _rotated)


_TOKENS = (1, 64, 1024, 16384)
_ROPE, _WRITE, _BOTH = (partial(preamble, op) for op in ("rope", "kv_cache_write", "rope_kv_write"))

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
}
