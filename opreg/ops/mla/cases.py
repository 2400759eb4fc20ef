"""Cases of `mla_cache_write` and `rope_mla_write`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from opreg.core.inputs import Inputs
from opreg.core.spec import Arguments, Case
from opreg.ops.kv_cache.cases.write import E4M3, E5M2
from opreg.ops.makers import misaligned, spread
from opreg.ops.rope import cases as rope
from opreg.ops.workload import Workload


def call(
    inputs: Inputs,
    tokens: int = 7,
    sizes: tuple[int, int] = (512, 64),
    *,
    blocks: int = 5,
    block_size: int = 16,
    cache_dtype: torch.dtype | None = None,
    slots: Sequence[int] | None = None,
    index: torch.dtype = torch.int64,
    **options: Any,
) -> Arguments:
    """As in a model, the latent and the key are views of one projection."""
    latent, key_pe = inputs.normal(tokens, sum(sizes)).split_with_sizes(sizes, dim=1)
    cache = inputs.empty(blocks, block_size, sum(sizes), dtype=cache_dtype)
    mapping = inputs.distinct(blocks * block_size, tokens, index) if slots is None else inputs.indices(slots, index)
    return {"latent": latent, "key_pe": key_pe, "cache": cache, "slot_mapping": mapping} | options


def fused_call(
    inputs: Inputs,
    heads: int = 6,
    rotary_dim: int | None = None,
    *,
    normed: bool = False,
    norm_dtype: torch.dtype | None = None,
    **keywords: Any,
) -> Arguments:
    """The query is the end of wider heads."""
    write = call(inputs, **keywords)
    tokens, size = write["key_pe"].shape
    return write | {
        "positions": inputs.integers(rope.ROWS, tokens, dtype=write["slot_mapping"].dtype),
        "query_pe": inputs.normal(tokens, heads, 3 * size)[..., 2 * size :],
        "cos_sin_cache": rope.table(inputs, rope.ROWS, rotary_dim or size),
        "norm": inputs.normal(write["latent"].shape[1], std=0.2, dtype=norm_dtype).add_(1) if normed else None,
    }


def _cases(make: Callable[..., Arguments]) -> tuple[Case, ...]:
    def with_tensor_scale(inputs: Inputs) -> Arguments:
        return make(inputs, cache_dtype=E5M2, scale=inputs.tensor([1.7], torch.float32))

    def into_one_layer(inputs: Inputs) -> Arguments:
        return make(inputs) | {"cache": inputs.empty(5, 3, 16, 576)[:, 1]}

    return (
        Case("plain", make),
        Case("padding, and rows beyond the mapping", partial(make, slots=[79, -1, 4, -(2**40), 30])),
        Case("only padding", partial(make, tokens=2, slots=[-1, -1], index=torch.int32)),
        Case("MiniCPM3's sizes, blocks of 1", partial(make, sizes=(256, 32), blocks=9, block_size=1)),
        Case("odd sizes", partial(make, sizes=(37, 6), block_size=7, index=torch.int32)),
        Case("one layer of a stacked cache", into_one_layer),
        Case("e4m3 that overflows", partial(make, cache_dtype=E4M3, scale=0.004), replay=True),
        Case("e5m2, tensor scale", with_tensor_scale),
        Case("misaligned", misaligned(make)),
        Case("gaps between elements", spread(make)),
        Case("zero tokens", partial(make, tokens=0)),
        Case("bad slots", partial(make, slots=[5, 80, 2**32 + 1, 6]), bad_indices=True),
        Case("70000 tokens", partial(make, tokens=70000, sizes=(256, 32), blocks=4400), large=True),
        Case(
            "past 32-bit offsets",
            partial(make, tokens=2, blocks=2**18, slots=[2**22 - 1, 3], index=torch.int32),
            dtypes=[torch.float16],
            large=True,
        ),
    )


MLA_CACHE_WRITE = _cases(call)

_normed = partial(fused_call, normed=True)

ROPE_MLA_WRITE = (
    *_cases(fused_call),
    Case("NeoX pairs, partial", partial(fused_call, rotary_dim=32, is_neox=True)),
    Case("norm, 128 heads", partial(_normed, heads=128, tokens=3, eps=0.1), replay=True),
    Case("float32 norm, e4m3", partial(_normed, norm_dtype=torch.float32, cache_dtype=E4M3, scale=0.3)),
    Case("norm, odd sizes, padding", partial(_normed, sizes=(37, 6), slots=[3, -1, 70])),
    Case("bad positions", lambda inputs: rope.with_bad_positions(fused_call(inputs)), bad_indices=True),
    Case("1500 tokens", partial(_normed, heads=16, tokens=1500, blocks=100), large=True),
)


def _of_model(model: Workload) -> dict[str, Any]:
    return {
        "tokens": model.tokens,
        "sizes": (model.latent_size, model.rotary_dim),
        "blocks": model.tokens // model.block_size + 8,
        "block_size": model.block_size,
        "cache_dtype": model.cache_dtype,
    }


def workload(inputs: Inputs, model: Workload) -> Arguments | None:
    return call(inputs, **_of_model(model)) if model.latent_size else None


def fused_workload(inputs: Inputs, model: Workload) -> Arguments | None:
    if not model.latent_size:
        return None
    return _normed(inputs, model.query_heads, is_neox=model.is_neox, **_of_model(model))
