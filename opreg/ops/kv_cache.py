"""`kv_cache_write`, and what every operator on a paged cache demands of it."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

import opreg_reference
from opreg.call import Call, TensorInfo
from opreg.dtypes import FLOAT8, INDICES
from opreg.ops.cases import kv_cache as cases
from opreg.spec import Arguments, OpSpec, Run, Tolerance
from opreg.validation import need, need_dtype, need_range, need_shape
from opreg_reference.kv_cache import gather

_FLOAT32 = torch.finfo(torch.float32)


class CacheShape(NamedTuple):
    blocks: int
    block_size: int
    heads: int
    head_size: int

    @classmethod
    def of(cls, cache: Tensor | TensorInfo, layout: str) -> "CacheShape":
        blocks, second, third, head_size = cache.shape
        return cls(blocks, *((second, third) if layout == "NHD" else (third, second)), head_size)


def validate_caches(call: Call, heads: int | str, key_size: int, value_size: int | str) -> CacheShape:
    """Check both caches and their scales. A size given as a name is free."""

    def need_cache(name: str, blocks: int | str, block_size: int | str, h: int | str, d: int | str) -> None:
        middle = (block_size, h) if call.layout == "NHD" else (h, block_size)
        need_shape(f"{name} ({call.layout})", call.arguments[name], blocks, *middle, d)
        need(call.arguments[name].numel() > 0, name, call.arguments[name], "non-empty")

    need_dtype("key_cache", call.key_cache, call.dtype, *FLOAT8)
    need_dtype("value_cache", call.value_cache, call.key_cache.dtype)
    need_cache("key_cache", "blocks", "block_size", heads, key_size)
    shape = CacheShape.of(call.key_cache, call.layout)
    need_cache("value_cache", shape.blocks, shape.block_size, shape.heads, value_size)
    for name in ("k_scale", "v_scale"):
        if (scale := call.arguments[name]) is None:
            continue
        need(call.key_cache.dtype in FLOAT8, name, scale, "None: only a float8 cache has a scale")
        if isinstance(scale, TensorInfo):
            need_dtype(name, scale, torch.float32)
            need(scale.shape in ((), (1,), (shape.heads,)), name, scale, f"of shape [1] or [{shape.heads}]")
        else:
            need(_FLOAT32.tiny <= scale <= _FLOAT32.max, name, scale, "a positive, finite float32")
    return shape


def validate_slots(call: Call, tokens: int) -> None:
    slots = call.slot_mapping
    need_dtype("slot_mapping", slots, *INDICES)
    need(slots.ndim == 1 and slots.shape[0] <= tokens, "slot_mapping", slots, f"of shape [{tokens}] or shorter")


def check_slots(slot_mapping: Tensor, key_cache: Tensor, layout: str, **_: Any) -> None:
    slots = math.prod(CacheShape.of(key_cache, layout)[:2])
    need_range("slot_mapping", slot_mapping, None, slots - 1, f"the cache has {slots} slots")


def harmless_writes(slot_mapping: Tensor, cache: CacheShape) -> tuple[Tensor, tuple[Tensor, Tensor], Tensor]:
    """For a writer that cannot skip a row: the tokens to store, their (blocks, rows), and whether any is valid.

    A row to be skipped repeats a valid row's write. With none, all name slot 0, which must be given what it
    already holds. No shape depends on a slot's value, and nothing is read on the host.
    """
    slots = slot_mapping.long()
    is_valid = (slots >= 0) & (slots < cache.blocks * cache.block_size)
    tokens = torch.arange(len(slots), device=slots.device)
    tokens = tokens.where(is_valid, (tokens * is_valid).amax())
    any_valid = is_valid.any()
    slots = slots.index_select(0, tokens) * any_valid
    return tokens, (slots // cache.block_size, slots % cache.block_size), any_valid


def touched_blocks(arguments: Arguments) -> Arguments:
    """The same write into caches that hold only block 0 and the blocks that it touches."""
    slots = arguments["slot_mapping"]
    blocks, block_size = CacheShape.of(arguments["key_cache"], arguments["layout"])[:2]
    is_written = (slots >= 0) & (slots < blocks * block_size)
    touched = torch.cat([slots.new_zeros(1), slots.where(is_written, 0) // block_size])
    kept, renumbered = touched.unique(return_inverse=True)
    moved = (renumbered[1:] * block_size + slots % block_size).where(is_written, slots)
    caches = {name: gather(arguments[name], kept) for name in ("key_cache", "value_cache")}
    return {**arguments, **caches, "slot_mapping": moved.to(slots.dtype)}


def write_apart(run: Run, arguments: Arguments) -> None:
    """Each cache is written by a call that takes it for both."""
    for name, scale in (("key", arguments["k_scale"]), ("value", arguments["v_scale"])):
        rows, cache = arguments[name], arguments[f"{name}_cache"]
        both = {
            "key": rows,
            "value": rows,
            "key_cache": cache,
            "value_cache": cache,
            "k_scale": scale,
            "v_scale": scale,
        }
        run("kv_cache_write", {**arguments, **both})


def _validate(call: Call) -> None:
    need_shape("key", call.key, "T", "H", "D")
    tokens, heads, key_size = call.key.shape
    need_dtype("value", call.value, call.dtype)
    need_shape("value", call.value, tokens, heads, "D")
    validate_caches(call, heads, key_size, call.value.shape[-1])
    validate_slots(call, tokens)


def cache_head_dims(arguments: Arguments) -> dict[str, int]:
    dim = 2 if arguments["layout"] == "NHD" else 1
    return {"key_cache": dim, "value_cache": dim, "k_scale": 0, "v_scale": 0}


def caches_differ_in_size(call: Call) -> bool:
    return bool(call.key_cache.shape[-1] != call.value_cache.shape[-1])


KV_CACHE_WRITE = OpSpec(
    "kv_cache_write",
    opreg_reference.kv_cache_write,
    primary="key",
    cases=cases.KV_CACHE_WRITE,
    validate=_validate,
    check_indices=check_slots,
    results=(),
    writes=("key_cache", "value_cache"),
    tolerance=lambda call, output: Tolerance(same_bits=True),
    features={"value_size": caches_differ_in_size},
    workload=cases.workload,
    compact=touched_blocks,
    apart=write_apart,
    head_dims=lambda arguments: {"key": 1, "value": 1} | cache_head_dims(arguments),
)
