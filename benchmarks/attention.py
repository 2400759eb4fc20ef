"""The fixed rows for attention: common shapes, what engines send, and what other models do."""

from collections.abc import Callable
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from benchmarks import attention_peers, sample
from benchmarks.architectures import MODELS
from benchmarks.rows import GEMMA_9B, GEMMA_27B, LLAMA, Model, Row
from benchmarks.steps import Dense, Lengths, Step, even, label, prompts
from opreg.core.spec import Arguments

DECODE, PREFILL, MIXED = even(64, 4096), prompts(4, 4096), even(1, 8192, 2048) + even(48, 2048)
SKEWED = tuple(Lengths(1, keys) for keys in (32768, *range(256, 256 + 61 * 63, 61)))


def _paged(name: str, model: Model, lengths: tuple[Lengths, ...], **traits: Any) -> Row:
    return Step(model, lengths, **traits).row(f"paged {name}", attention_peers.FLASHINFER_PAGED | attention_peers.FA3)


def _of(model: str, name: str, lengths: tuple[Lengths, ...], **traits: Any) -> Row:
    return Step(MODELS[model], lengths, **traits).row(f"{model} {name} {label(lengths)}")


def _single(heads: int, head_size: int, queries: int, keys: int) -> Row:
    def make() -> Arguments:
        normal = Model(dtype=torch.float16).normal
        key, value = normal(2, keys, heads, head_size)
        query = normal(queries, heads, head_size).squeeze(0)
        return {"query": query, "key": key, "value": value, "soft_cap": 30.0}

    return Row(
        f"single H={heads} D={head_size} {queries}x{keys}",
        "attention",
        make,
        4 * (queries + keys) * heads * head_size,
        sample.outputs,
        attention_peers.FLASHINFER_SINGLE,
        flops=4 * queries * keys * heads * head_size,
        expected=sample.expected,
    )


def _merge(tokens: int) -> Row:
    rows = 2, tokens, LLAMA.query_heads

    def make() -> Arguments:
        (out_a, out_b), (lse_a, lse_b) = LLAMA.normal(*rows, LLAMA.head_size), LLAMA.normal(*rows).float()
        return {"out_a": out_a, "lse_a": lse_a, "out_b": out_b, "lse_b": lse_b}

    def outputs(a: SimpleNamespace, call: Callable[[], Any]) -> list[Tensor]:
        return [result.contiguous() for result in call()]

    moved_bytes = 3 * tokens * LLAMA.query_heads * (2 * LLAMA.head_size + 4)
    peers = {"vLLM": [attention_peers.vllm_merge]}
    return Row(f"llama3-8b merge T={tokens}", "merge_attention", make, moved_bytes, outputs, peers)


_COMMON_SHAPES = {
    "decode 1x32768": even(1, 32768),
    "decode 8x1024": even(8, 1024),
    "decode 64x4096": DECODE,
    "decode skewed": SKEWED,
    "prefill 4x4096": PREFILL,
    "mixed": MIXED,
}

COMMON_SUITES = {
    "attention": [
        *(
            _paged(f"{name} {shape}", model, lengths)
            for name, model in (("gemma27b", GEMMA_27B), ("gemma9b", GEMMA_9B), ("llama8b", LLAMA))
            for shape, lengths in _COMMON_SHAPES.items()
        ),
        *(
            _single(heads, size, queries, keys)
            for size in (128, 256)
            for heads, queries, keys in ((4, 1, 33001), (32, 1, 33001), (32, 1, 729), (32, 987, 31111))
        ),
    ],
    "attention-more": [
        _paged("llama8b decode 13x1777", LLAMA, even(13, 1777)),
        _paged("llama8b prefill 3x3001", LLAMA, prompts(3, 3001)),
        _paged("group of 7 decode 32x2048", Model(28, 4), even(32, 2048)),
        _paged("group of 7 prefill 4x4096", Model(28, 4), PREFILL),
        _paged("window 4096 decode 16x16384", replace(LLAMA, window=4096), even(16, 16384)),
        _paged("window 4096 prefill 1x16384", replace(LLAMA, window=4096), prompts(1, 16384)),
        _paged("float8 decode 64x4096", LLAMA, DECODE, float8=True),
        _paged("llama8b decode 1x33000", LLAMA, even(1, 33000)),
        _paged("llama8b decode 1x330000", LLAMA, even(1, 330000)),
    ],
}

WIDE_SUITES = {
    "engines": [
        *(
            _of("llama3-8b", "verify", even(*sizes, queries))
            for sizes in ((1, 32768), (64, 4096))
            for queries in (4, 8)
        ),
        _of("llama3-8b", "verify", even(8, 16384, 4)),
        *(_of("llama3-70b", "verify", even(*sizes)) for sizes in ((8, 16384, 4), (8, 16384, 8), (64, 4096, 8))),
        *(_of("llama3-8b", "chunk", even(1, 32768, queries)) for queries in (128, 512)),
        _of("llama3-8b", "short prompts", prompts(256, 64)),
        _of("llama3-8b", "shared prefix", even(1, 8192, 64), causal=False),  # the first half of a cascade
        *(_merge(tokens) for tokens in (64, 8192)),
        *(_of("llama3-8b", "short decode", lengths) for lengths in (even(512, 256), even(2048, 100))),
        _of("llama3-8b", "float8 decode", DECODE, float8=True),
        _of("llama3-8b", "block=1 decode", DECODE, block_size=1),
    ],
    "staging": [
        _of("llama3-8b", "float8 prefill", PREFILL, float8=True),
        _of("llama3-8b", "float8 mixed", MIXED, float8=True),
        _of("qwen3-235b", "float8 chunk", even(1, 12800, 1660), float8=True),
        _of("llama3-8b", "block=1 prefill", PREFILL, block_size=1),
        _of("gpt-oss full", "block=1 chunk", even(1, 3584, 2253), block_size=1),
    ],
    "wide-heads": [
        Step(Model(16, 2, 512), lengths).row(f"heads of 512 {name} {label(lengths)}", attention_peers.VLLM_TRITON)
        for name, lengths in (("decode", DECODE), ("decode", even(1, 32768)), ("prefill", PREFILL), ("mixed", MIXED))
    ],
    "float8-query": [
        _of("llama3-8b", name, lengths, float8=True, float8_query=True)
        for name, lengths in (("decode", DECODE), ("verify", even(64, 4096, 8)), ("prefill", PREFILL), ("mixed", MIXED))
    ],
    "models": [
        *(_of(model, "decode", DECODE) for model in ("gpt-oss window", "gpt-oss full", "qwen2.5-7b", "qwen3-235b")),
        *(_of(model, "decode", even(32, 2048)) for model in ("phi3-mini", "llama2-7b")),
        *(_of(model, "prefill", PREFILL) for model in ("gpt-oss window", "gpt-oss full", "qwen2.5-7b", "phi3-mini")),
        *(_of("gemma2-27b", f"scores x{gain} prefill", PREFILL, gain=gain) for gain in (1, 8, 32)),
        _of("gemma2-9b", "scores x32 prefill", PREFILL, gain=32),
        _of("gemma2-27b", "scores x32 decode", even(8, 1024), gain=32),
        Dense(Model(16, 16, 80), 4, 4096, causal=False).row("qwen2-vl vit non-causal"),
        Dense(Model(24, 24), 1, 8192, causal=False).row("flux.1 non-causal"),
        Dense(LLAMA, 1, 16384).row("llama3-8b causal"),
    ],
}
