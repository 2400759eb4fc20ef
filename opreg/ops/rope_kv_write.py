"""`rope_kv_write`."""

import math
from dataclasses import replace
from typing import Any

import torch

import opreg_reference
from opreg.call import Call
from opreg.ops import kv_cache, rope
from opreg.ops.cases import rope_kv_write as cases
from opreg.ops.kv_cache import CacheShape
from opreg.spec import Arguments, OpSpec, Run, Tolerance
from opreg.validation import need, need_dtype, need_shape


def _validate(call: Call) -> None:
    rope.validate_rotation(call)
    tokens = rope.token_shape(call)
    need(len(tokens) == 1, "positions", call.positions, "of shape [T] or, with sections, [3, T]")
    need(call.sections is not None or not call.interleaved, "interleaved", True, "False without sections")
    heads = rope.count_heads("key", call.key, tokens, call.head_size)
    kv_cache.validate_caches(call, heads, call.head_size, "D")
    value_size = call.value_cache.shape[-1]
    need_dtype("value", call.value, call.dtype)
    value_heads = rope.count_heads("value", call.value, tokens, value_size)
    need(value_heads == heads, "value", call.value, f"{heads} heads of {value_size}, like value_cache")
    kv_cache.validate_slots(call, tokens[0])
    for name in ("q_norm", "k_norm"):
        if weight := call.arguments[name]:
            need_dtype(name, weight, torch.float32, call.dtype)
            need_shape(name, weight, call.head_size)
    need(0 <= call.eps < math.inf, "eps", call.eps, "finite and not negative")


def _check_indices(**arguments: Any) -> None:
    rope.check_positions(**arguments)
    kv_cache.check_slots(**arguments)


def _tolerance(call: Call, output: str) -> Tolerance:
    """A norm sums in an order of the backend's choosing; all else is exact."""
    if output == "value_cache":
        return Tolerance(same_bits=True)
    weight = call.q_norm if output == "query" else call.k_norm
    return replace(rope.exact_rotation(call, output), same_bits=weight is None)


def _write_apart(run: Run, arguments: Arguments) -> None:
    """Through caches of the call's own, with a block for each token."""
    key, tokens = arguments["key"], arguments["key"].shape[0]
    heads = CacheShape.of(arguments["key_cache"], arguments["layout"]).heads
    own = {
        name: key.new_empty(tokens + 1, 1, heads, arguments[name].shape[-1]) for name in ("key_cache", "value_cache")
    }
    plainly = {
        "slot_mapping": torch.arange(tokens, device=key.device),
        "layout": "NHD",
        "k_scale": None,
        "v_scale": None,
    }
    run("rope_kv_write", {**arguments, **own, **plainly})
    kv_cache.write_apart(
        run, {**arguments, "key": own["key_cache"][:tokens, 0], "value": own["value_cache"][:tokens, 0]}
    )


ROPE_KV_WRITE = OpSpec(
    "rope_kv_write",
    opreg_reference.rope_kv_write,
    primary="query",
    cases=cases.ROPE_KV_WRITE,
    validate=_validate,
    check_indices=_check_indices,
    results=(),
    writes=("query", "key_cache", "value_cache"),
    tolerance=_tolerance,
    features={"value_size": kv_cache.caches_differ_in_size},
    workload=cases.workload,
    compact=kv_cache.touched_blocks,
    apart=_write_apart,
    head_dims=lambda arguments: {"query": 1, "key": 1, "value": 1} | kv_cache.cache_head_dims(arguments),
)
