"""`mla_cache_write` and `rope_mla_write`."""

import math
from dataclasses import replace
from typing import Any

from torch import Tensor

import opreg_reference
from opreg.core.call import Call
from opreg.core.dtypes import FLOAT8, INDICES
from opreg.core.spec import Arguments, OpSpec, Tolerance, two_roundings
from opreg.core.validation import need, need_dtype, need_shape
from opreg.ops.kv_cache import spec as kv_cache
from opreg.ops.mla import cases
from opreg.ops.norm.spec import validate_weights
from opreg.ops.rope import spec as rope


def _validate_write(call: Call) -> None:
    latent, key_pe, cache = call.latent, call.key_pe, call.cache
    need_shape("latent", latent, "T", "L")
    need_shape("key_pe", key_pe, latent.shape[0], "R")
    for name, rows in (("latent", latent), ("key_pe", key_pe)):
        need_dtype(name, rows, call.dtype)
        need(rows.shape[1] > 0, name, rows, "at least one element wide")
    need_dtype("cache", cache, call.dtype, *FLOAT8)
    need_shape("cache", cache, "blocks", "block_size", latent.shape[1] + key_pe.shape[1])
    need(cache.numel() > 0, "cache", cache, "non-empty")
    kv_cache.validate_scale(call, "scale", cache, heads=1)
    kv_cache.validate_slots(call, latent.shape[0])


def _check_write(slot_mapping: Tensor, cache: Tensor, scale: float | Tensor | None, **_: Any) -> None:
    kv_cache.check_scale("scale", scale)
    kv_cache.check_slots(slot_mapping, math.prod(cache.shape[:2]))


def _lost_writes(slot_mapping: Tensor, cache: Tensor, scale: float | Tensor | None, **_: Any) -> Tensor:
    return kv_cache.lost_writes(slot_mapping, math.prod(cache.shape[:2]), scale)


def _touched_blocks(arguments: Arguments) -> Arguments:
    return kv_cache.with_touched_blocks(arguments, ["cache"], *arguments["cache"].shape[:2])


MLA_CACHE_WRITE = OpSpec(
    "mla_cache_write",
    opreg_reference.mla_cache_write,
    primary="latent",
    cases=cases.MLA_CACHE_WRITE,
    validate=_validate_write,
    check_indices=_check_write,
    skips=_lost_writes,
    results=(),
    writes=("cache",),
    caches=("cache",),
    tolerance=lambda call, output: Tolerance(same_bits=True),
    workload=cases.workload,
    compact=_touched_blocks,
    head_dims=lambda arguments: {},
    symbolic=True,
)


def _validate_fused(call: Call) -> None:
    _validate_write(call)
    tokens, size = call.key_pe.shape
    need_dtype("positions", call.positions, *INDICES)
    need_shape("positions", call.positions, tokens)
    need_shape("query_pe", call.query_pe, tokens, "H", size)
    need(call.query_pe.shape[1] > 0, "query_pe", call.query_pe, "of at least one head")
    rope.validate_table(call, size)
    validate_weights(call, call.latent.shape[1], "norm")


def _check_fused(**arguments: Any) -> None:
    rope.check_positions(**arguments)
    _check_write(**arguments)


def _fused_tolerance(call: Call, output: str) -> Tolerance:
    """A norm sums in an order of the backend's choosing; all else is exact."""
    return replace(two_roundings(call, output), same_bits=output == "query_pe" or call.norm is None)


ROPE_MLA_WRITE = replace(
    MLA_CACHE_WRITE,
    name="rope_mla_write",
    reference=opreg_reference.rope_mla_write,
    primary="query_pe",
    cases=cases.ROPE_MLA_WRITE,
    validate=_validate_fused,
    check_indices=_check_fused,
    writes=("query_pe", "cache"),
    tolerance=_fused_tolerance,
    workload=cases.fused_workload,
    head_dims=lambda arguments: {"query_pe": 1},
)
