"""`locate_tokens` and `kv_cache_append`.

Both work behind other public names, `PagedBatch.locate` and `flash_attn_with_kvcache`. They set `is_backward` for its
effect on selection: a strict config that names only a backend without them must not break those callers.
"""

import math
from typing import Any

import torch

import opreg_reference
from opreg.core.call import Call
from opreg.core.dtypes import FLOAT8, INDICES
from opreg.core.spec import Arguments, OpSpec, Run, Tolerance
from opreg.core.validation import need, need_dtype, need_shape
from opreg.ops.attention.spec import validate_indices
from opreg.ops.step import cases, indices
from opreg_reference.append import empty_results
from opreg_reference.locate import empty_places


def _validate_locate(call: Call) -> None:
    need(call.num_tokens is None or call.num_tokens >= 0, "num_tokens", call.num_tokens, "an int, at least 0")
    need(call.block_size >= 1, "block_size", call.block_size, "an int, at least 1")
    need_shape("block_table", call.block_table, "B", "max_blocks")
    validate_indices("kv_lens", call.kv_lens, call.block_table.shape[0])
    if call.cu_seqlens_q:
        validate_indices("cu_seqlens_q", call.cu_seqlens_q, call.block_table.shape[0] + 1)


LOCATE_TOKENS = OpSpec(
    "locate_tokens",
    opreg_reference.locate_tokens,
    primary="block_table",
    cases=cases.LOCATE_TOKENS,
    dtypes=INDICES,
    validate=_validate_locate,
    check_indices=indices.check_located,
    skips=indices.lost_in_locating,
    results=("positions", "slots"),
    tokens=lambda call: call.kv_lens.shape[0] if call.num_tokens is None else call.num_tokens,
    workload=cases.locate_workload,
    allocate=empty_places,
    is_backward=True,
    symbolic=True,
)


def _validate_rows(call: Call, name: str, bounds: str, sequences: int, heads: int | str, size: int | str) -> None:
    need_dtype(name, call.arguments[name], call.dtype)
    if call.arguments[bounds]:
        validate_indices(bounds, call.arguments[bounds], sequences + 1)
    need_shape(name, call.arguments[name], *(["T"] if call.arguments[bounds] else [sequences, "S"]), heads, size)


def _validate_rotation(call: Call, sequences: int, size: int) -> None:
    cos, sin = call.rotary_cos, call.rotary_sin
    if not cos:
        for name in ("rotary_sin", "rotary_seqlens"):
            need(not call.arguments[name], "rotary_cos", None, f"given with {name}")
        return
    need_dtype("rotary_cos", cos, torch.float32, call.dtype)
    need_shape("rotary_cos", cos, "max_position", "rotary_dim / 2")
    fits = cos.shape[0] > 0 and 0 < 2 * cos.shape[1] <= size
    need(fits, "rotary_cos", cos, "non-empty, and at most half as wide as a head of {}", size)
    need(sin, "rotary_sin", None, "given with rotary_cos")
    need_dtype("rotary_sin", sin, cos.dtype)
    need_shape("rotary_sin", sin, *cos.shape)
    if call.rotary_seqlens:
        validate_indices("rotary_seqlens", call.rotary_seqlens, sequences)


def _validate_append(call: Call) -> None:
    key, cache, table = call.key, call.key_cache, call.block_table
    validate_indices("cache_seqlens", call.cache_seqlens, "B")
    need_dtype("key_cache", cache, call.dtype, *FLOAT8)
    need_shape("key_cache", cache, "blocks", "block_size", "Hk", "D")
    need(cache.numel() > 0, "key_cache", cache, "non-empty")
    (sequences,), (blocks, _, heads, size) = call.cache_seqlens.shape, cache.shape
    _validate_rows(call, "key", "cu_seqlens_k", sequences, heads, size)
    if call.value or call.value_cache:
        for name in ("value", "value_cache"):
            need(call.arguments[name], name, None, "given too, to store values")
        need_dtype("value_cache", call.value_cache, cache.dtype)
        need_shape("value_cache", call.value_cache, *cache.shape[:-1], "Dv")
        need(call.value_cache.numel() > 0, "value_cache", call.value_cache, "non-empty")
        need_dtype("value", call.value, call.dtype)
        need_shape("value", call.value, *key.shape[:-1], call.value_cache.shape[-1])
    if table:
        validate_indices("block_table", table, sequences, "max_blocks")
        need(table.shape[1] > 0, "block_table", table, "of at least one column")
    else:
        need(sequences <= blocks, "key_cache", cache, "of a block for each of the {} sequences", sequences)
    if call.query:
        _validate_rows(call, "query", "cu_seqlens_q", sequences, "Hq", size)
        fits = call.query.shape[-2] > 0 and call.query.shape[-2] % heads == 0
        need(fits, "query", call.query, "a multiple of the keys' {} heads", heads)
    _validate_rotation(call, sequences, size)


def _append_apart(run: Run, arguments: Arguments) -> Any:
    """The keys go first, and then the values, as keys that are not rotated."""
    keys_only = {**arguments, "value": None, "value_cache": None}
    results = run("kv_cache_append", keys_only)
    unrotated = dict.fromkeys(("query", "rotary_cos", "rotary_sin", "rotary_seqlens"))
    run("kv_cache_append", keys_only | unrotated | {"key": arguments["value"], "key_cache": arguments["value_cache"]})
    return results


KV_CACHE_APPEND = OpSpec(
    "kv_cache_append",
    opreg_reference.kv_cache_append,
    primary="key",
    cases=cases.KV_CACHE_APPEND,
    validate=_validate_append,
    check_indices=indices.check_appended,
    skips=indices.lost_in_appending,
    results=("rotated", "kv_lens", "own_blocks"),
    writes=("key_cache", "value_cache"),
    caches=("key_cache", "value_cache"),
    tolerance=lambda call, output: Tolerance(same_bits=True),
    tokens=lambda call: math.prod(call.key.shape[:-2]),
    workload=cases.append_workload,
    allocate=empty_results,
    apart=_append_apart,
    head_dims=lambda arguments: dict.fromkeys(("key", "value", "query", "rotated", "key_cache", "value_cache"), -2),
    is_backward=True,
    symbolic=True,
)
