"""`kv_cache_write` and `rope_kv_write`, and what every operator on a paged cache demands of it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import opreg_reference
from opreg.core.call import Call, TensorInfo
from opreg.core.dtypes import FLOAT8, INDICES
from opreg.core.spec import Arguments, OpSpec, Run, Tolerance
from opreg.core.validation import FLOAT32, need, need_dtype, need_range, need_shape
from opreg.ops.kv_cache.cases import rope_write, write
from opreg.ops.kv_cache.shapes import CacheShape
from opreg.ops.norm.spec import validate_weights
from opreg.ops.rope import spec as rope
from opreg.ops.rope.shapes import count_heads, token_shape
from opreg_reference.formats import FORMATS, SIZE_MULTIPLE, Coding, codings
from opreg_reference.kv_cache import gather

_FORMAT_OF_BITS = {keys.bits: name for name, (keys, values) in FORMATS.items() if keys == values}


def validate_caches(call: Call, heads: int | str, key_size: int | str, value_size: int | str) -> CacheShape:
    """Check both caches and their scales. A size given as a name is free."""

    def need_cache(name: str, coding: Coding | None, *wanted: int | str) -> None:
        cache, (blocks, block_size, h, d) = call.arguments[name], wanted
        if coding:
            _need_packed(f"{name} (kv_format={call.kv_format!r})", cache, coding, (blocks, h, block_size), d)
        else:
            middle = (block_size, h) if call.layout == "NHD" else (h, block_size)
            need_shape(f"{name} ({call.layout})", cache, blocks, *middle, d)
        need(cache.numel() > 0, name, cache, "non-empty")

    if not call.kv_format:
        if call.key_cache.dtype == torch.uint8:
            needed = f"{' or '.join(map(repr, FORMATS))} for a uint8 key_cache. If it holds float8, view it as that"
            need(False, "kv_format", None, needed)
        need_dtype("key_cache", call.key_cache, call.dtype, *FLOAT8)
        need_dtype("value_cache", call.value_cache, call.key_cache.dtype)
    key_coding, value_coding = codings(call.kv_format)
    need_cache("key_cache", key_coding, "blocks", "block_size", heads, key_size)
    shape = CacheShape.of_keys(call.arguments)
    need_cache("value_cache", value_coding, shape.blocks, shape.block_size, shape.heads, value_size)
    for name in ("k_scale", "v_scale"):
        validate_scale(call, name, call.key_cache, shape.heads)
    return shape


def _need_packed(name: str, cache: TensorInfo, coding: Coding, outer: Sequence[int | str], size: int | str) -> None:
    is_packed = cache.dtype == torch.uint8 and cache.ndim == 5 and cache.shape[-1] == coding.width
    need(is_packed, name, cache, "a cache that opreg.empty_kv_cache has made in this format")
    size = coding.size_of(cache.shape) if isinstance(size, str) else size
    needed = f"for heads whose size is a multiple of {SIZE_MULTIPLE}, not {{}}"
    need(size > 0 and size % SIZE_MULTIPLE == 0, name, cache, needed, size)
    need_shape(name, cache, *outer, *coding.row_shape(size))
    slab = replace(cache, shape=cache.shape[2:], strides=cache.strides[2:])
    need(slab.is_contiguous(), name, "a view with gaps", "contiguous within each head of each block")


def validate_scale(call: Call, name: str, cache: TensorInfo, heads: int) -> None:
    if (scale := call.arguments[name]) is None:
        return
    need(cache.dtype in FLOAT8, name, scale, "None: only a float8 cache has a scale")
    if isinstance(scale, TensorInfo):
        need_dtype(name, scale, torch.float32)
        need(scale.shape in ((), (1,), (heads,)), name, scale, "one number, or one for each of {} KV heads", heads)
    else:
        need(FLOAT32.tiny <= scale <= FLOAT32.max, name, scale, "a positive, finite float32")


def validate_slots(call: Call, tokens: int) -> None:
    slots = call.slot_mapping
    need_dtype("slot_mapping", slots, *INDICES)
    need(slots.ndim == 1 and slots.shape[0] <= tokens, "slot_mapping", slots, "of shape [{}] or shorter", tokens)


def check_slots_and_scales(**arguments: Any) -> None:
    check_scales(arguments["k_scale"], arguments["v_scale"])
    check_slots(arguments["slot_mapping"], CacheShape.of_keys(arguments).slots)


def check_slots(slot_mapping: Tensor, slots: int) -> None:
    need_range("slot_mapping", slot_mapping, None, slots - 1, f"the cache has {slots} slots")


def check_scales(k_scale: float | Tensor | None, v_scale: float | Tensor | None) -> None:
    check_scale("k_scale", k_scale)
    check_scale("v_scale", v_scale)


def check_scale(name: str, scale: float | Tensor | None) -> None:
    """A tensor is held to the same range as a number. This reads its values."""
    for value in scale.flatten().tolist() if isinstance(scale, Tensor) else ():
        need(FLOAT32.tiny <= value <= FLOAT32.max, name, f"a tensor that holds {value}", "positive and finite")


def lost_writes(slot_mapping: Tensor, slots: int, *scales: float | Tensor | None) -> Tensor:
    """What `check_slots` and `check_scale` refuse, found without waiting for the device."""
    lost = [slot_mapping > min(slots - 1, torch.iinfo(slot_mapping.dtype).max)]
    lost += [(x.clamp(FLOAT32.tiny, FLOAT32.max) != x).flatten() for x in scales if isinstance(x, Tensor)]
    return torch.cat(lost) if len(lost) > 1 else lost[0]


def _lost_writes(slot_mapping: Tensor, k_scale: Any, v_scale: Any, **arguments: Any) -> Tensor:
    return lost_writes(slot_mapping, CacheShape.of_keys(arguments).slots, k_scale, v_scale)


def with_touched_blocks(arguments: Arguments, caches: Sequence[str], blocks: int, block_size: int) -> Arguments:
    """The same write into caches that hold only block 0 and the blocks that it touches."""
    slots = arguments["slot_mapping"]
    is_written = (slots >= 0) & (slots < blocks * block_size)
    touched = torch.cat([slots.new_zeros(1), slots.where(is_written, 0) // block_size])
    kept, renumbered = touched.unique(return_inverse=True)
    moved = (renumbered[1:] * block_size + slots % block_size).where(is_written, slots)
    compact = {name: gather(arguments[name], kept) for name in caches}
    return {**arguments, **compact, "slot_mapping": moved.to(slots.dtype)}


def _touched_blocks(arguments: Arguments) -> Arguments:
    shape = CacheShape.of_keys(arguments)
    return with_touched_blocks(arguments, ("key_cache", "value_cache"), shape.blocks, shape.block_size)


def write_apart(run: Run, arguments: Arguments) -> None:
    """Each cache is written by a call that takes it for both."""
    for name, coding in zip(("key", "value"), codings(arguments["kv_format"]), strict=True):
        rows, cache, scale = arguments[name], arguments[f"{name}_cache"], arguments[f"{name[0]}_scale"]
        both = {
            "key": rows,
            "value": rows,
            "key_cache": cache,
            "value_cache": cache,
            "k_scale": scale,
            "v_scale": scale,
            "kv_format": None if coding is None else _FORMAT_OF_BITS[coding.bits],
        }
        run("kv_cache_write", {**arguments, **both})


def _values_are_keys(arguments: Arguments) -> bool:
    """Whether each value is its key, or the start of it, and goes to the same place: DeepSeek's latent cache."""
    pairs = ((arguments["key"], arguments["value"]), (arguments["key_cache"], arguments["value_cache"]))
    first, second = arguments["k_scale"], arguments["v_scale"]
    has_tensors = isinstance(first, Tensor) or isinstance(second, Tensor)
    scales_agree = first is second if has_tensors else first == second
    is_alike = scales_agree and (not arguments["kv_format"] or pairs[1][0].shape == pairs[1][1].shape)
    return is_alike and all((a.data_ptr(), a.stride()) == (b.data_ptr(), b.stride()) for a, b in pairs)


def _validate_write(call: Call) -> None:
    need_shape("key", call.key, "T", "H", "D")
    tokens, heads, key_size = call.key.shape
    need_dtype("value", call.value, call.dtype)
    need_shape("value", call.value, tokens, heads, "D")
    validate_caches(call, heads, key_size, call.value.shape[-1])
    validate_slots(call, tokens)


def cache_head_dims(arguments: Arguments) -> dict[str, int]:
    dim = 2 if arguments["layout"] == "NHD" and not arguments["kv_format"] else 1
    return {"key_cache": dim, "value_cache": dim, "k_scale": 0, "v_scale": 0}


def caches_differ_in_size(call: Call) -> bool:
    return bool(CacheShape.of_keys(call.arguments).head_size != CacheShape.of_values(call.arguments).head_size)


KV_CACHE_WRITE = OpSpec(
    "kv_cache_write",
    opreg_reference.kv_cache_write,
    primary="key",
    cases=write.KV_CACHE_WRITE,
    validate=_validate_write,
    check_indices=check_slots_and_scales,
    skips=_lost_writes,
    results=(),
    writes=("key_cache", "value_cache"),
    caches=("key_cache", "value_cache"),
    tolerance=lambda call, output: Tolerance(same_bits=True),
    features={"value_size": caches_differ_in_size},
    workload=write.workload,
    compact=_touched_blocks,
    apart=write_apart,
    caches_agree=_values_are_keys,
    head_dims=lambda arguments: {"key": 1, "value": 1} | cache_head_dims(arguments),
    symbolic=True,
)


def _validate_fused(call: Call) -> None:
    rope.validate_rotation(call)
    tokens = token_shape(call)
    need(len(tokens) == 1, "positions", call.positions, "of shape [T] or, with sections, [3, T]")
    need(call.sections is not None or not call.interleaved, "interleaved", True, "False without sections")
    heads = count_heads("key", call.key, tokens, call.head_size)
    validate_caches(call, heads, call.head_size, "D")
    value_size = CacheShape.of_values(call.arguments).head_size
    need_dtype("value", call.value, call.dtype)
    value_heads = count_heads("value", call.value, tokens, value_size)
    need(value_heads == heads, "value", call.value, "{} heads of {}, like value_cache", heads, value_size)
    validate_slots(call, tokens[0])
    validate_weights(call, call.head_size, "q_norm", "k_norm")


def _check_fused_indices(**arguments: Any) -> None:
    rope.check_positions(**arguments)
    check_slots_and_scales(**arguments)


def _fused_tolerance(call: Call, output: str) -> Tolerance:
    """A norm sums in an order of the backend's choosing; all else is exact."""
    if output == "value_cache":
        return Tolerance(same_bits=True)
    weight = call.q_norm if output == "query" else call.k_norm
    if output == "key_cache" and call.kv_format and weight is not None:  # which may tip some codes by a step
        return Tolerance(rtol=4 / 2 ** FORMATS[call.kv_format].keys.bits + rope.exact_rotation(call, output).rtol)
    return replace(rope.exact_rotation(call, output), same_bits=weight is None)


def _decoded_keys(call: Call, output: str, tensor: Tensor) -> Tensor:
    coding = codings(call.kv_format)[0]
    return coding.decode(*coding.split(tensor)) if coding and output == "key_cache" and call.k_norm else tensor


def _rotate_and_write_apart(run: Run, arguments: Arguments) -> None:
    """Through caches of the call's own, with a block for each token."""
    key, tokens = arguments["key"], arguments["key"].shape[0]
    shapes = {"key_cache": CacheShape.of_keys(arguments), "value_cache": CacheShape.of_values(arguments)}
    own = {name: key.new_empty(tokens + 1, 1, shape.heads, shape.head_size) for name, shape in shapes.items()}
    plainly = {
        "slot_mapping": torch.arange(tokens, device=key.device),
        "layout": "NHD",
        "k_scale": None,
        "v_scale": None,
        "kv_format": None,
    }
    run("rope_kv_write", {**arguments, **own, **plainly})
    write_apart(run, {**arguments, "key": own["key_cache"][:tokens, 0], "value": own["value_cache"][:tokens, 0]})


ROPE_KV_WRITE = OpSpec(
    "rope_kv_write",
    opreg_reference.rope_kv_write,
    primary="query",
    cases=rope_write.ROPE_KV_WRITE,
    validate=_validate_fused,
    check_indices=_check_fused_indices,
    skips=_lost_writes,
    results=(),
    writes=("query", "key_cache", "value_cache"),
    caches=("key_cache", "value_cache"),
    tolerance=_fused_tolerance,
    decode=_decoded_keys,
    features={"value_size": caches_differ_in_size},
    workload=rope_write.workload,
    compact=_touched_blocks,
    apart=_rotate_and_write_apart,
    later_options=["weight_offset"],
    head_dims=lambda arguments: {"query": 1, "key": 1, "value": 1} | cache_head_dims(arguments),
    symbolic=True,
)
