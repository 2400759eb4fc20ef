"""The rows for the rest of a layer: the norms, the gate and MLA's cache writes."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from benchmarks import layer_peers, rows
from benchmarks.rows import BLOCK_SIZE, LLAMA, Row
from opreg.core.spec import Arguments

LATENT, ROTARY, QUERY_HEADS, SLOTS = 512, 64, 16, 2**16  # DeepSeek-V3 on each of eight GPUs
TOKENS = (1, 64, 8192)

normal = LLAMA.normal


def _returned_or(*written: str) -> Callable[[SimpleNamespace, Callable[[], Any]], list[Tensor]]:
    """The outputs of a kernel that returns a tuple of them, or else writes them to these arguments."""

    def outputs(a: SimpleNamespace, call: Callable[[], Any]) -> list[Tensor]:
        result = call()
        return list(result) if isinstance(result, tuple) else [getattr(a, name) for name in written]

    return outputs


def _row(name: str, op: str, make: Callable[[], Arguments], elements: int, *written: str) -> Row:
    return Row(name, op, make, 2 * elements, peers=layer_peers.PEERS, outputs=_returned_or(*written))


def _norm(size: int, tokens: int) -> Row:
    def make() -> Arguments:
        return {"x": normal(tokens, size), "weight": normal(size), "out": normal(tokens, size)}

    return _row(f"rms_norm {size} T={tokens}", "rms_norm", make, (2 * tokens + 1) * size, "out")


def _add_norm(size: int, tokens: int) -> Row:
    def make() -> Arguments:
        return {"x": normal(tokens, size), "residual": normal(tokens, size), "weight": normal(size), "inplace": True}

    return _row(f"add_rms_norm {size} T={tokens}", "add_rms_norm", make, (4 * tokens + 1) * size, "x", "residual")


def _add_norm_in_float32(size: int, tokens: int) -> Row:
    """Of the peers, only torch.compile takes a float32 residual."""
    row = _add_norm(size, tokens)

    def make() -> Arguments:
        return row.make() | {"residual": normal(tokens, size).float()}

    name, peers = f"add_rms_norm {size} float32 residual T={tokens}", {"torch.compile": [layer_peers.inductor]}
    return replace(row, name=name, make=make, moved_bytes=(12 * tokens + 2) * size, peers=peers)


def _gate(activation: str, size: int, tokens: int) -> Row:
    def make() -> Arguments:
        return {"x": normal(tokens, 2 * size), "activation": activation, "out": normal(tokens, size)}

    return _row(f"{activation} gate {size} T={tokens}", "act_and_mul", make, 3 * tokens * size, "out")


def latent_write(op: str, tokens: int) -> Row:
    rotates = op == "rope_mla_write"

    def make() -> Arguments:
        latent, key_pe = normal(tokens, LATENT + ROTARY).split([LATENT, ROTARY], dim=1)
        cache = latent.new_zeros(SLOTS // BLOCK_SIZE, BLOCK_SIZE, LATENT + ROTARY)
        slots = torch.randperm(SLOTS - 1, device=cache.device)[:tokens] + 1  # SGLang skips slot 0
        arguments = {"latent": latent, "key_pe": key_pe, "cache": cache, "slot_mapping": slots}
        if rotates:
            arguments["positions"] = torch.randint_like(slots, LLAMA.max_position)
            arguments["query_pe"] = normal(tokens, QUERY_HEADS, ROTARY)
            arguments["cos_sin_cache"] = rows.table(ROTARY, LLAMA.max_position)
        return arguments

    elements = 2 * tokens * (LATENT + ROTARY + rotates * (QUERY_HEADS + 1) * ROTARY)
    return _row(f"{op} T={tokens}", op, make, elements, "cache", *["query_pe"] * rotates)


_KERNELS: list[Callable[[int], Row]] = [
    partial(_norm, 4096),
    partial(_add_norm, 4096),
    partial(_gate, "silu", 14336),
    partial(_gate, "gelu_tanh", 14336),
    partial(latent_write, "mla_cache_write"),
    partial(latent_write, "rope_mla_write"),
]
_AFTER_A_PRODUCT: list[Callable[[int], Row]] = [
    *_KERNELS[:2],
    partial(rows.preamble, "rope_kv_write", "rope+kv_write llama8b", LLAMA),
]

SUITES = {
    "layer": [row(tokens) for row in _KERNELS for tokens in TOKENS],
    "layer-more": [
        *(row(size, 300) for row in (_norm, _add_norm) for size in (896, 2304, 7168, 16384)),
        *(_add_norm_in_float32(4096, tokens) for tokens in TOKENS),
        *(_norm(128, heads) for heads in (32, 32 * 1024)),
        *(_gate("silu", size, 300) for size in (768, 4864, 18944)),
    ],
    "after-a-product": [
        replace(row(tokens), follows_a_product=True) for row in _AFTER_A_PRODUCT for tokens in (1, 64, 1024)
    ],
}
