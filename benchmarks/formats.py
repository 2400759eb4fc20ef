"""The cache formats, against 16 bits: FA3 on the long decodes, and elsewhere the same backend."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

import opreg
from benchmarks import attention_peers, drawn
from benchmarks.attention import DECODE, MIXED, PREFILL
from benchmarks.peers import Peer
from benchmarks.rows import LLAMA, Row, preamble
from benchmarks.steps import Step, even, label
from opreg.kit import CacheShape, KvFormat
from opreg_reference.formats import FORMATS

LONG_DECODES = DECODE, even(8, 32768)
LONG_DECODE = "long decode"  # a kind of rows, after its format's name
OTHER_STEPS = {"prefill": PREFILL, "chunk": even(1, 8192, 512), "mixed": MIXED}


def in_16_bits(a: SimpleNamespace) -> dict[str, Any]:
    """The arguments that turn a call on a small cache into one on a bfloat16 cache of the same values."""
    shape = CacheShape.of_keys(vars(a))
    slots = torch.arange(shape.slots, device=a.key_cache.device)
    rows = opreg.kv_cache_read(a.key_cache, a.value_cache, slots, kv_format=a.kv_format)
    key_cache, value_cache = (each.unflatten(0, shape[:2]) for each in rows)
    return {"key_cache": key_cache, "value_cache": value_cache, "kv_format": None, "k_scale": None, "v_scale": None}


def _on_16_bits(peer: Peer) -> Peer:
    return lambda op, a: peer(op, SimpleNamespace(**vars(a) | in_16_bits(a)))


def _against_fa3(name: str, step: Step) -> Row:
    peers = {peer: list(map(_on_16_bits, kernels)) for peer, kernels in attention_peers.FA3.items()}
    return step.row(f"{name} {LONG_DECODE} {label(step.lengths)}", peers, kind=f"{name} {LONG_DECODE}")


def _against_itself(name: str, kind: str, step: Step) -> Row:
    row = step.row(f"{step.kv_format} {name}", peers={}, kind=f"{step.kv_format} {kind}")
    return replace(row, baseline=in_16_bits)


def _write(op: str, kv_format: KvFormat, tokens: int) -> Row:
    row = preamble(op, f"{kv_format} {op}", LLAMA, tokens, kv_format=kv_format)
    plain = preamble(op, "", LLAMA, 1).make

    def baseline(a: SimpleNamespace) -> dict[str, Any]:
        return {name: plain()[name] for name in ("key_cache", "value_cache", "kv_format")}

    return replace(row, peers={}, kind=f"{kv_format} {op}", baseline=baseline)


def rows() -> list[Row]:
    found = [_against_fa3("float8", Step(LLAMA, lengths, float8=True)) for lengths in LONG_DECODES]
    for kv_format in FORMATS:
        step = partial(Step, LLAMA, kv_format=kv_format)
        found += [_against_fa3(kv_format, step(lengths)) for lengths in LONG_DECODES]
        found += [_against_itself(f"{kind} {label(each)}", kind, step(each)) for kind, each in OTHER_STEPS.items()]
        found += [_write(op, kv_format, tokens) for op in ("kv_cache_write", "rope_kv_write") for tokens in (64, 8192)]
    return found


def drawn_rows(seed: int) -> list[Row]:
    """The decodes and verifications of the suite `drawn`, in each format."""
    return [
        _against_itself(name.removesuffix(" float8"), kind, replace(step, float8=False, kv_format=kv_format))
        for kv_format in FORMATS
        for name, kind, step in drawn.steps(seed)
        if kind in ("decode", "verify")
    ]
