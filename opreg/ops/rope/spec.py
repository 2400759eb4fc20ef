"""`rope` and `mrope`."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import opreg_reference
from opreg.core.call import Call
from opreg.core.dtypes import INDICES
from opreg.core.spec import Arguments, Gradient, OpSpec, Tolerance, two_roundings
from opreg.core.validation import need, need_dtype, need_range, need_shape
from opreg.ops.rope import cases, gradient
from opreg.ops.rope.shapes import count_heads, token_shape


def validate_table(call: Call, head_size: int) -> None:
    table = call.cos_sin_cache
    need_dtype("cos_sin_cache", table, torch.float32, call.dtype)
    need_shape("cos_sin_cache", table, "max_position", "rotary_dim")
    rows, rotary_dim = table.shape
    fits = rows > 0 and rotary_dim % 2 == 0 and 0 < rotary_dim <= head_size
    need(fits, "cos_sin_cache", table, "of 1 or more rows, and of an even width up to {}", head_size)


def validate_rotation(call: Call) -> None:
    positions, sections = call.positions, call.arguments.get("sections")
    need_dtype("positions", positions, *INDICES)
    need(call.head_size > 0, "head_size", call.head_size, "positive")
    validate_table(call, call.head_size)
    rotary_dim = call.cos_sin_cache.shape[1]
    if sections is None:
        need(positions.ndim in (1, 2), "positions", positions, "of shape [T] or [B, S]")
    else:
        fits = positions.ndim == 1 or (positions.ndim in (2, 3) and positions.shape[0] == 3)
        need(fits, "positions", positions, "of shape [3, T], [3, B, S] or [T]")
        fits = len(sections) == 3 and min(sections) >= 0 and sum(sections) == rotary_dim // 2
        need(fits, "sections", list(sections), "three counts that sum to rotary_dim / 2 = {}", rotary_dim // 2)
    for name in ("query", "key"):
        if tensor := call.arguments[name]:
            need_dtype(name, tensor, call.dtype)
            count_heads(name, tensor, token_shape(call), call.head_size)


def check_positions(positions: Tensor, cos_sin_cache: Tensor, **_: Any) -> None:
    rows = cos_sin_cache.shape[0]
    need_range("positions", positions, 0, rows - 1, f"cos_sin_cache has {rows} rows")


def exact_rotation(call: Call, output: str) -> Tolerance:
    return replace(two_roundings(call, output), same_bits=True)


def _allocate(query: Tensor, key: Tensor | None, **_: Any) -> tuple[Tensor, Tensor | None]:
    return query.new_empty(query.shape), None if key is None else key.new_empty(key.shape)


def _head_dims(arguments: Arguments) -> dict[str, int]:
    dims = arguments["positions"].dim()
    return dict.fromkeys(("query", "key"), dims - ("sections" in arguments and dims > 1))


ROPE = OpSpec(
    "rope",
    opreg_reference.rope,
    primary="query",
    cases=cases.ROPE,
    validate=validate_rotation,
    check_indices=check_positions,
    results=("query", "key"),
    tolerance=exact_rotation,
    tokens=lambda call: math.prod(token_shape(call)),
    workload=cases.rope_workload,
    allocate=_allocate,
    gradient=Gradient(("query", "key"), gradient.of_rotation, is_linear=True),
    head_dims=_head_dims,
    symbolic=True,
)

MROPE = replace(ROPE, name="mrope", reference=opreg_reference.mrope, cases=cases.MROPE, workload=cases.mrope_workload)
