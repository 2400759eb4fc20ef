"""`kv_cache_read` and `copy_blocks`."""

import torch
from torch import Tensor

import opreg_reference
from opreg.core.call import Call
from opreg.core.dtypes import CACHE_DTYPES, FLOATS, INDICES
from opreg.core.errors import InvalidInputError
from opreg.core.spec import Arguments, OpSpec, Tolerance
from opreg.core.validation import need, need_dtype, need_range, need_shape
from opreg.ops.cache_copy import cases, shapes
from opreg.ops.kv_cache import spec as kv_cache
from opreg_reference.cache_copy import empty_rows
from opreg_reference.kv_cache import gather


def _validate_read(call: Call) -> None:
    kv_cache.validate_caches(call, "H", "D", "Dv")
    need_dtype("slot_mapping", call.slot_mapping, *INDICES)
    need_shape("slot_mapping", call.slot_mapping, "T")
    wanted = call.arguments["dtype"]
    need(wanted is None or wanted in FLOATS, "dtype", wanted, "float32, float16, bfloat16 or None")


KV_CACHE_READ = OpSpec(
    "kv_cache_read",
    opreg_reference.kv_cache_read,
    primary="key_cache",
    cases=cases.KV_CACHE_READ,
    dtypes=CACHE_DTYPES,
    opt_in_dtypes=[torch.uint8],
    validate=_validate_read,
    check_indices=kv_cache.check_slots_and_scales,
    results=("key", "value"),
    tolerance=lambda call, output: Tolerance(same_bits=True),
    features={"value_size": kv_cache.caches_differ_in_size},
    tokens=lambda call: call.slot_mapping.shape[0],
    workload=cases.read_workload,
    allocate=empty_rows,
    head_dims=lambda arguments: {"key": 1, "value": 1} | kv_cache.cache_head_dims(arguments),
    symbolic=True,
)


def _validate_copy(call: Call) -> None:
    source, target, pairs, rank = call.source, call.target, call.pairs, call.target.ndim
    need(rank > 0 and target.numel() > 0, "target", target, "non-empty, with a dimension of blocks")
    need(-rank <= call.dim < rank, "dim", call.dim, "from {} to {}", -rank, rank - 1)
    need_dtype("source", source, call.dtype)
    dim = call.dim % rank
    need_shape("source", source, *target.shape[:dim], "blocks", *target.shape[dim + 1 :])
    need(source.numel() > 0, "source", source, "non-empty")
    need_dtype("pairs", pairs, *INDICES)
    need_shape("pairs", pairs, "N", 2)
    is_near = pairs.device in (source.device, target.device) or pairs.device.type == "cpu"
    need(is_near, "pairs", f"on {pairs.device}", "on the device of either cache, or on the CPU")


def _spans_devices(call: Call) -> bool:
    """Outside a CUDA graph, any backend can fetch the pairs."""
    return bool(call.source.device != call.device or (call.capturing and call.pairs.device != call.device))


def _is_one_cache(source: Tensor, target: Tensor) -> bool:
    return (source.device, source.data_ptr(), source.stride()) == (target.device, target.data_ptr(), target.stride())


def _check_pairs(source: Tensor, target: Tensor, pairs: Tensor, dim: int) -> None:
    for column, (name, cache) in enumerate((("source", source), ("target", target))):
        blocks = cache.shape[dim]
        need_range(f"pairs[:, {column}]", pairs[:, column], 0, blocks - 1, f"{name} has {blocks} blocks")
    origins: dict[int, int] = {}
    for read, written in pairs.tolist():
        if origins.setdefault(written, read) != read:
            raise InvalidInputError(f"pairs copies both block {origins[written]} and block {read} to block {written}")
    for read in origins.values() if _is_one_cache(source, target) else ():
        if origins.get(read, read) != read:
            raise InvalidInputError(f"block {read} is both read and written; within one cache, that takes two calls")


def _lost_copies(source: Tensor, target: Tensor, pairs: Tensor, dim: int) -> Tensor:
    """What `_check_pairs` refuses, found without waiting for the device."""
    read, written = pairs.long().unbind(1)
    kept_read, kept_written = read.clamp(0, source.shape[dim] - 1), written.clamp(0, target.shape[dim] - 1)
    origins = torch.arange(target.shape[dim], device=pairs.device).scatter(0, kept_written, read)
    is_lost = (kept_read != read) | (kept_written != written) | (origins[kept_written] != read)
    if source is target or (target.is_cuda and _is_one_cache(source, target)):  # XLA's tensors have no address
        is_lost |= origins[kept_read.clamp(max=target.shape[dim] - 1)] != read
    return is_lost


def _touched_blocks(arguments: Arguments) -> Arguments:
    """The same copy between caches that hold only block 0 and the blocks that it touches."""
    dim, compact, columns = arguments["dim"], {}, []
    for name, blocks in zip(("source", "target"), arguments["pairs"].unbind(1), strict=True):
        cache = arguments[name]
        exists = (blocks >= 0) & (blocks < cache.shape[dim])
        kept, renumbered = torch.cat([blocks.new_zeros(1), blocks.where(exists, 0)]).unique(return_inverse=True)
        compact[name] = gather(cache.movedim(dim, 0), kept.to(cache.device)).movedim(0, dim)
        columns.append(renumbered[1:].where(exists, -1).to(blocks.dtype))
    return arguments | compact | {"pairs": torch.stack(columns, dim=1)}


COPY_BLOCKS = OpSpec(
    "copy_blocks",
    opreg_reference.copy_blocks,
    primary="target",
    cases=cases.COPY_BLOCKS,
    dtypes=CACHE_DTYPES,
    opt_in_dtypes=[torch.uint8],
    anywhere=("source", "pairs"),
    validate=_validate_copy,
    check_indices=_check_pairs,
    skips=_lost_copies,
    results=(),
    writes=("target",),
    caches=("target",),
    tolerance=lambda call, output: Tolerance(same_bits=True),
    features={
        "two_devices": _spans_devices,
        "many_strides": lambda call: len(shapes.BlockViews.of(call).shape) > shapes.DIMS,
    },
    tokens=lambda call: call.pairs.shape[0],
    workload=cases.copy_workload,
    compact=_touched_blocks,
    may_alias=("source", "target"),
    symbolic=True,
)
