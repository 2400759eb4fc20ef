"""Cases of `rope_kv_write`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from opreg.core.inputs import Inputs
from opreg.core.spec import Arguments, Case
from opreg.ops.kv_cache.cases import write
from opreg.ops.kv_cache.cases.write import E4M3, E5M2
from opreg.ops.makers import fused, misaligned, spread
from opreg.ops.rope import cases as rope
from opreg.ops.workload import Workload


def call(
    inputs: Inputs,
    tokens: int = 7,
    heads: tuple[int, int] = (4, 2),
    sizes: tuple[int, int] = (128, 128),
    rotary_dim: int | None = None,
    *,
    flat: bool = False,
    sections: Sequence[int] | None = None,
    norms: Sequence[str] = (),
    norm_dtype: torch.dtype | None = None,
    **keywords: Any,
) -> Arguments:
    value = inputs.normal(tokens, heads[1], sizes[1])
    return {
        **rope.call(inputs, (tokens,), heads, sizes[0], rotary_dim, flat=flat, sections=sections),
        "value": value.flatten(1) if flat else value,
        **{name: inputs.normal(sizes[0], std=0.2, dtype=norm_dtype).add_(1) for name in norms},
        **write.destination(inputs, tokens, heads[1], sizes, **keywords),
    }


def _of_fused_qkv(inputs: Inputs) -> Arguments:
    rows = (x.flatten(1) for x in fused(inputs, 7, 128, 4, 2, 2))
    return call(inputs) | dict(zip(("query", "key", "value"), rows, strict=True))


def _tensor_scales(inputs: Inputs) -> Arguments:
    return call(inputs, rotary_dim=64, cache_dtype=E5M2, layout="HND") | write.head_scales(inputs, 2)


def _bad_positions(inputs: Inputs) -> Arguments:
    return rope.with_bad_positions(call(inputs, rotary_dim=64))


_normed = partial(call, norms=("q_norm", "k_norm"))
_packed = partial(Case, dtypes=[torch.float32, torch.bfloat16])

ROPE_KV_WRITE = (
    Case("plain", call),
    Case("views of one QKV", _of_fused_qkv),
    Case("GPT-J pairs, HND", partial(call, flat=True, is_neox=False, layout="HND", index=torch.int32)),
    Case("partial rotation", partial(call, rotary_dim=32)),
    Case("odd sizes", partial(call, heads=(3, 1), sizes=(10, 7), rotary_dim=6, block_size=7, flat=True)),
    Case("narrower values", partial(call, sizes=(192, 128), rotary_dim=64)),
    Case("padding", partial(call, slots=[79, -1, 4, -1, 30])),
    Case("MRoPE", partial(call, sections=rope.SECTIONS)),
    Case("norms", _normed, replay=True),
    Case("norms, interleaved MRoPE", partial(_normed, sections=(24, 20, 20), interleaved=True, eps=0.1)),
    Case("float32 norms, partial", partial(_normed, sizes=(256, 256), rotary_dim=64, norm_dtype=torch.float32)),
    Case("Qwen3.5's norms", partial(_normed, sizes=(256, 256), rotary_dim=64, weight_offset=1.0)),
    Case("key norm alone", partial(call, sizes=(96, 96), norms=["k_norm"], is_neox=False)),
    Case("e4m3", partial(call, cache_dtype=E4M3, k_scale=0.3, v_scale=2.0)),
    Case("e4m3 with norms", partial(_normed, cache_dtype=E4M3, k_scale=0.3)),
    Case("e5m2, tensor scales", _tensor_scales),
    Case("k8v4", partial(call, kv_format="k8v4", flat=True, slots=[79, -1, 4, -1, 30]), replay=True),
    _packed("int4, partial", partial(call, sizes=(192, 128), rotary_dim=64, is_neox=False, kv_format="int4")),
    _packed("int8 with norms", partial(_normed, sizes=(64, 64), kv_format="int8")),
    _packed("int4 with norms, gaps", spread(partial(_normed, sizes=(96, 96), block_size=5, kv_format="int4"))),
    Case("misaligned", misaligned(call)),
    Case("gaps between channels", spread(partial(_normed, weight_offset=-0.5))),
    Case("zero tokens", partial(call, tokens=0)),
    Case("bad positions", _bad_positions, bad_indices=True),
    Case("bad slots", partial(call, slots=[5, 80, 2**32 + 1, 6]), bad_indices=True),
    Case("1500 tokens", partial(_normed, tokens=1500, heads=(28, 7), blocks=100), large=True),
    Case("1500 tokens, k8v4", partial(call, tokens=1500, heads=(28, 7), blocks=100, kv_format="k8v4"), large=True),
    Case("70000 tokens", partial(call, tokens=70000, heads=(1, 1), sizes=(64, 64), blocks=4400), large=True),
)


def workload(inputs: Inputs, model: Workload) -> Arguments | None:
    if not model.is_rotated:
        return None
    norms = {name: inputs.normal(model.head_size) for name in ("q_norm", "k_norm") if model.qk_norm}
    return rope.of_model(inputs, model) | norms | write.model_destination(inputs, model)
