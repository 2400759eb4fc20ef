"""Cases of `rope` and `mrope`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opreg.core.inputs import Inputs
from opreg.core.spec import Arguments, Case
from opreg.ops.makers import fused, misaligned, projected, spread
from opreg.ops.workload import Workload

ROWS = 512  # of a case's table
SECTIONS = (16, 24, 24)


def table(inputs: Inputs, rows: int, rotary_dim: int, dtype: torch.dtype = torch.float32) -> Tensor:
    if inputs.device.type == "meta":
        return inputs.empty(rows, rotary_dim, dtype=dtype)
    angles = torch.outer(torch.arange(rows), 10000 ** -(torch.arange(0, rotary_dim, 2) / rotary_dim))
    return inputs.tensor(torch.cat([angles.cos(), angles.sin()], dim=1), dtype)


def call(
    inputs: Inputs,
    tokens: Sequence[int] = (7,),
    heads: tuple[int, int] = (4, 2),
    head_size: int = 128,
    rotary_dim: int | None = None,
    *,
    flat: bool = True,
    index: torch.dtype = torch.int64,
    narrow_table: bool = False,
    **options: Any,
) -> Arguments:
    axes = (3,) if options.get("sections") else ()
    query, key = (inputs.normal(*tokens, h, head_size) if h else None for h in heads)
    return {
        "positions": inputs.integers(ROWS, *axes, *tokens, dtype=index),
        "query": query.flatten(-2) if flat and query is not None else query,
        "key": key.flatten(-2) if flat and key is not None else key,
        "head_size": head_size,
        "cos_sin_cache": table(inputs, ROWS, rotary_dim or head_size, inputs.dtype if narrow_table else torch.float32),
        **options,
    }


def _of_fused_qkv(inputs: Inputs, **keywords: Any) -> Arguments:
    query, key, _ = fused(inputs, 7, 128, 4, 2, 2)
    return call(inputs, **keywords) | {"query": query.flatten(1), "key": key.flatten(1)}


def _tail_of_wider_heads(inputs: Inputs, **keywords: Any) -> Arguments:
    query, key = inputs.normal(7, 16, 192)[..., 128:], inputs.normal(7, 1, 576)[..., 512:]
    return call(inputs, head_size=64, is_neox=False, inplace=True, **keywords) | {"query": query, "key": key}


def _heads_before_tokens(inputs: Inputs, **keywords: Any) -> Arguments:
    query, key = (inputs.normal(2, heads, 5, 128).transpose(1, 2) for heads in (4, 2))
    return call(inputs, (2, 5), **keywords) | {"query": query, "key": key}


def _one_row_of_positions(inputs: Inputs) -> Arguments:
    return call(inputs, (3, 5)) | {"positions": inputs.integers(ROWS, 1, 5).expand(3, 5)}


def _text_alone(inputs: Inputs) -> Arguments:
    return call(inputs, (3,)) | {"sections": SECTIONS}


def _positions_of_a_wider_buffer(inputs: Inputs) -> Arguments:
    return call(inputs, sections=SECTIONS, is_neox=False) | {"positions": inputs.integers(ROWS, 3, 20)[:, 4:11]}


def _special_values(inputs: Inputs, **keywords: Any) -> Arguments:
    arguments, info = call(inputs, **keywords), torch.finfo(inputs.dtype)
    values = [0.0, -0.0, torch.inf, -torch.inf, torch.nan, info.max, info.tiny, info.tiny / 4]
    arguments["query"][:, : len(values)] = inputs.tensor(values)
    return arguments


def with_bad_positions(arguments: Arguments) -> Arguments:
    """Past the table, before it, and one that a cut to 32 bits would make valid."""
    positions = torch.atleast_2d(arguments["positions"])
    positions[0, 1], positions[-1, 3], positions[len(positions) // 2, 5] = ROWS, -1, 2**32 + 1
    return arguments


def _bad_positions(inputs: Inputs, **keywords: Any) -> Arguments:
    return with_bad_positions(call(inputs, **keywords))


def _past_32_bit_offsets(inputs: Inputs) -> Arguments:
    query = inputs.empty(3, 2**30 + 64)[:, :512].copy_(inputs.normal(3, 512))
    return call(inputs, (3,), index=torch.int32, inplace=True) | {"query": query}


_mrope = partial(call, sections=SECTIONS)

ROPE = (
    Case("plain", call),
    Case("in place", partial(call, inplace=True), replay=True),
    Case("GPT-J pairs", partial(call, is_neox=False, flat=False)),
    Case("partial rotation", partial(call, rotary_dim=64)),
    Case("partial rotation in place", partial(call, rotary_dim=96, inplace=True)),
    Case("partial GPT-J", partial(call, head_size=256, rotary_dim=64, is_neox=False)),
    Case("rotary_dim 6", partial(call, heads=(8, 8), head_size=10, rotary_dim=6, inplace=True)),
    Case("odd head size", partial(call, heads=(3, 1), head_size=7, rotary_dim=6, is_neox=False)),
    Case("one KV head, not in place", partial(call, heads=(28, 1), head_size=64)),
    Case("no key", partial(call, heads=(4, 0))),
    Case("batch of sequences", partial(call, tokens=(2, 5), index=torch.int32)),
    Case("one row of positions", _one_row_of_positions),
    Case("heads before tokens", _heads_before_tokens),
    Case("table in the query's dtype", partial(call, narrow_table=True)),
    Case("views of one QKV", partial(_of_fused_qkv, inplace=True)),
    Case("views of one QKV, not in place", _of_fused_qkv),
    Case("tail of wider heads", _tail_of_wider_heads),
    Case("misaligned", misaligned(partial(call, inplace=True))),
    Case("gaps between channels", spread(partial(call, inplace=True))),
    Case("special values", _special_values),
    Case("zero tokens", partial(call, tokens=(0,))),
    Case("bad positions", partial(_bad_positions, rotary_dim=64), bad_indices=True),
    Case("1500 tokens", partial(call, tokens=(1500,), heads=(29, 7), inplace=True), large=True),
    Case("70000 tokens", partial(call, tokens=(70000,), heads=(2, 1), head_size=64), large=True),
    Case("past 32-bit offsets", _past_32_bit_offsets, dtypes=[torch.float16], large=True),
)

MROPE = (
    Case("plain", _mrope),
    Case("interleaved", partial(call, sections=(24, 20, 20), interleaved=True, inplace=True), replay=True),
    Case("interleaved GPT-J", partial(call, sections=(24, 20, 20), interleaved=True, is_neox=False)),
    Case("GPT-J pairs, cut positions", _positions_of_a_wider_buffer),
    Case("partial rotation", partial(call, rotary_dim=64, sections=(11, 11, 10), narrow_table=True)),
    Case("an empty section", partial(call, heads=(8, 0), head_size=10, rotary_dim=6, sections=(2, 0, 1))),
    Case("three text tokens", _text_alone),
    Case("batch of sequences", partial(_mrope, tokens=(3, 3), index=torch.int32, flat=False)),
    Case("heads before tokens", partial(_heads_before_tokens, sections=SECTIONS, inplace=True)),
    Case("views of one QKV", partial(_of_fused_qkv, sections=SECTIONS, inplace=True)),
    Case("misaligned", misaligned(_mrope)),
    Case("gaps between channels", spread(partial(_mrope, interleaved=True))),
    Case("zero tokens", partial(_mrope, tokens=(0,))),
    Case("bad positions", partial(_bad_positions, sections=SECTIONS), bad_indices=True),
    Case("70000 tokens", partial(_mrope, tokens=(70000,), heads=(2, 1)), large=True),
)


def of_model(inputs: Inputs, model: Workload) -> Arguments:
    """What a model passes to every rotation, and the value that lies beside its query and key."""
    query, key, value = (x.flatten(1) for x in projected(inputs, model))
    mrope = {"sections": model.sections, "interleaved": model.interleaved} if model.sections else {}
    return {
        "positions": inputs.integers(model.context, *((3,) if mrope else ()), model.tokens),
        "query": query,
        "key": key,
        "value": value,
        "head_size": model.head_size,
        "cos_sin_cache": table(inputs, model.context, model.rotary_dim),
        "is_neox": model.is_neox,
        **mrope,
    }


def _in_place(inputs: Inputs, model: Workload) -> Arguments:
    arguments = of_model(inputs, model)
    del arguments["value"]
    return arguments | {"inplace": True}


def rope_workload(inputs: Inputs, model: Workload) -> Arguments | None:
    return _in_place(inputs, model) if model.is_rotated and not model.sections else None


def mrope_workload(inputs: Inputs, model: Workload) -> Arguments | None:
    return _in_place(inputs, model) if model.is_rotated and model.sections else None
