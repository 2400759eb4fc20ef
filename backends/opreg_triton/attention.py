"""`attention`, `paged_attention` and `merge_attention`. No length is read on the host."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opreg import Call, PagedBatch
from opreg.kit import MOST_KEYS, Extent
from opreg_triton import launch, tiling
from opreg_triton.launch import Target, ceil_div, power_of_two
from opreg_triton.views import Heads, Vector, cache_scale, vector

# Split keys make whole waves of programs: one, or more once a part would exceed KEYS_PER_PART.
PROGRAMS_PER_PROCESSOR = 2
KEYS_PER_PART = 1024
MOST_WAVES = 8

Result = Tensor | tuple[Tensor, Tensor]


class Batch(NamedTuple):
    q_bounds: Vector = ()
    k_bounds: Vector = ()
    kv_lens: Vector = ()
    table: Vector = ()


class Parts(NamedTuple):
    """Results over parts of the keys, `rows` of them for each program, and each row's (first, count)."""

    out: Tensor
    log_mass: Tensor
    directory: Tensor
    rows: int


@dataclass(frozen=True)
class Plan:
    target: Target
    extent: Extent


def declines(call: Call) -> str | None:
    extent = Extent.of(call)
    if not tiling.choose(1, extent, call.dtype.itemsize, launch.target_of(call.device)):
        return f"heads of {extent.head_size} and {extent.value_size} lanes do not fit in shared memory"
    return extent.excess() or launch.declines(call)


def prepare(call: Call) -> Plan:
    return Plan(launch.prepare(call), Extent.of(call))


def attention(
    plan: Plan,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    soft_cap: float | None = None,
    causal: bool = False,
    window: int | None = None,
    scale: float | None = None,
    sinks: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_q_len: int | None = None,
    max_kv_len: int | None = None,
    return_lse: bool = False,
    out: Tensor | None = None,
) -> Result:
    stored = {
        "key": Heads.of_tokens(key, key.dim() - 2, 0),
        "value": Heads.of_tokens(value, key.dim() - 2, 0),
        "k_scale": cache_scale(None),
        "v_scale": cache_scale(None),
        "blocks": 0,
        "table_stride": 0,
        "BLOCK_SIZE": 1,
    }
    batch = Batch(vector(cu_seqlens_q), vector(cu_seqlens_k))
    scoring = _scoring(query, soft_cap, causal, window, scale, sinks)
    return _attend(plan, query, batch, stored | scoring, return_lse, out)


def paged_attention(
    plan: Plan,
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    batch: PagedBatch,
    *,
    layout: str = "NHD",
    soft_cap: float | None = None,
    causal: bool = True,
    window: int | None = None,
    scale: float | None = None,
    sinks: Tensor | None = None,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    return_lse: bool = False,
    out: Tensor | None = None,
) -> Result:
    stored = {
        "key": Heads.of_cache(key_cache, layout),
        "value": Heads.of_cache(value_cache, layout),
        "k_scale": cache_scale(k_scale),
        "v_scale": cache_scale(v_scale),
        "blocks": len(key_cache),
        "table_stride": batch.block_table.stride(0),
        "BLOCK_SIZE": plan.extent.block_size,
    }
    lengths = Batch(vector(batch.cu_seqlens_q), (), vector(batch.kv_lens), vector(batch.block_table))
    return _attend(
        plan, query, lengths, stored | _scoring(query, soft_cap, causal, window, scale, sinks), return_lse, out
    )


def merge_attention(
    target: Target, out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor
) -> tuple[Tensor, Tensor]:
    def by_token(part: Tensor, lanes: int) -> Heads:
        return Heads.of_tokens(part.reshape(-1, heads, lanes), 1, lanes)

    heads, size = out_a.shape[-2:]
    out, lse = out_a.new_empty(out_a.shape), lse_a.new_empty(lse_a.shape)
    rows = max(1, 1024 // power_of_two(size))
    target.launch(
        "merge_two",
        ceil_div(lse.numel(), rows),
        out_a=by_token(out_a, size),
        lse_a=by_token(lse_a, 1),
        out_b=by_token(out_b, size),
        lse_b=by_token(lse_b, 1),
        out=out,
        lse=lse,
        rows=lse.numel(),
        HEADS=heads,
        SIZE=size,
        ROWS=rows,
    )
    return out, lse


def _scoring(
    query: Tensor, soft_cap: float | None, causal: bool, window: int | None, scale: float | None, sinks: Tensor | None
) -> dict[str, Any]:
    return {
        "scale": float(query.shape[-1] ** -0.5 if scale is None else abs(scale)),
        "NEGATED": scale is not None and scale < 0,
        "soft_cap": float(soft_cap) if soft_cap else None,
        "window": min(window or MOST_KEYS, MOST_KEYS),
        "sinks": vector(sinks),
        "CAUSAL": causal,
    }


def _attend(
    plan: Plan, query: Tensor, batch: Batch, arguments: dict[str, Any], return_lse: bool, out: Tensor | None
) -> Result:
    def by_sequence(rows: Tensor) -> Heads:
        is_one_each = batch.table and not batch.q_bounds
        return Heads.of_tokens(rows[:, None], 2, 0) if is_one_each else Heads.of_tokens(rows, rows.dim() - 2, 0)

    target, extent, heads = plan.target, plan.extent, query.shape[-2]
    head_size, group, longest, total_rows = (
        extent.head_size,
        extent.group,
        extent.longest_query,
        extent.tokens * heads,
    )
    queries = extent.tokens if batch.q_bounds else longest
    out = query.new_empty(*query.shape[:-1], extent.value_size) if out is None else out
    lse = query.new_empty(query.shape[:-1], dtype=torch.float32) if return_lse else None
    if total_rows == 0:
        return out if lse is None else (out, lse)

    is_decode = longest == 1 or longest * group <= tiling.DECODE_ROWS
    tile = tiling.choose(longest * group if is_decode else MOST_KEYS, extent, query.itemsize, target)
    assert tile, "`declines` has ruled this out"
    tiles = ceil_div(queries * group, tile.rows)
    tiles = tiles * extent.sequences if not batch.q_bounds else tiles + extent.sequences

    parts, spare_slots = None, 0
    if is_decode or tiles * extent.kv_heads < target.processors:
        wave = max(1, target.processors * PROGRAMS_PER_PROCESSOR // extent.kv_heads)
        spare_slots = wave * min(
            max(tiles * extent.longest_seen // (wave * KEYS_PER_PART), 1), MOST_WAVES if is_decode else 1
        )
        rows = min(tile.rows, power_of_two(group)) if queries == 1 else tile.rows
        log_mass = query.new_empty((tiles + spare_slots) * extent.kv_heads * rows, dtype=torch.float32)
        directory = query.new_empty(total_rows, 2, dtype=torch.int64)
        parts = Parts(log_mass.new_empty(len(log_mass), extent.value_size), log_mass, directory, rows)

    lanes, more_lanes = tiling.key_lanes(head_size)
    results = {"out": by_sequence(out), "lse": lse, "queries": queries, "KV_HEADS": extent.kv_heads}
    target.launch(
        "attention",
        (tiles + spare_slots) * extent.kv_heads,
        **arguments,
        **results,
        query=by_sequence(query),
        batch=batch,
        sequences=extent.sequences,
        keys=extent.keys,
        parts_out=parts,
        spare_slots=spare_slots,
        GROUP=group,
        HEAD_SIZE=head_size,
        LANES=lanes,
        MORE_LANES=more_lanes,
        VALUE_SIZE=extent.value_size,
        VALUE_LANES=tiling.value_lanes(extent.value_size),
        ROWS=tile.rows,
        KEYS=tile.keys,
        num_warps=tile.warps,
        num_stages=tile.stages,
        **({"maxnreg": tile.registers} if tile.registers else {}),  # an option that AMD lacks
    )
    if parts:
        at_once = max(1, 4096 // power_of_two(extent.value_size))
        target.launch(
            "merge_parts", total_rows, **results, parts=parts, HEADS=heads, SIZE=extent.value_size, AT_ONCE=at_once
        )
    return out if lse is None else (out, lse)
