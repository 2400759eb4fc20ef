"""The checks of a `StateBatch`, and the part of a pool that a call touches."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from opreg.core.call import Call
from opreg.core.dtypes import INDICES
from opreg.core.errors import InvalidInputError
from opreg.core.spec import Arguments
from opreg.core.validation import need_dtype, need_range, need_shape
from opreg.ops.attention.indices import check_bounds
from opreg.ops.kv_cache.spec import lost_writes
from opreg.ops.recurrent.batch import StateBatch


def validate_batch(call: Call, tokens: int) -> None:
    batch = call.batch
    need_shape("batch.slots", batch.slots, "B" if batch.cu_seqlens_q else tokens)
    (sequences,) = batch.slots.shape
    sizes = {"slots": sequences, "cu_seqlens_q": sequences + 1, "has_state": sequences, "save_slots": tokens}
    for name, size in sizes.items():
        if member := getattr(batch, name):
            need_dtype(f"batch.{name}", member, *((torch.bool,) if name == "has_state" else INDICES))
            need_shape(f"batch.{name}", member, size)


def check_batch(rows: Tensor, state: Tensor, batch: StateBatch) -> None:
    """`rows` has one for each token. This reads the indices."""
    why = f"state has {len(state)} slots"
    need_range("batch.slots", batch.slots, None, len(state) - 1, why)
    if batch.save_slots is not None:
        need_range("batch.save_slots", batch.save_slots, None, len(state) - 1, why)
    if batch.cu_seqlens_q is not None:
        check_bounds("batch.cu_seqlens_q", batch.cu_seqlens_q, len(rows))
    _check_sharing(batch)


def _check_sharing(batch: StateBatch) -> None:
    """Sequences run side by side, so a slot may be written only once, and then no other sequence may start from it."""
    slots = batch.slots.tolist()
    bounds = range(len(slots) + 1) if batch.cu_seqlens_q is None else batch.cu_seqlens_q.tolist()
    saves = None if batch.save_slots is None else batch.save_slots.tolist()
    live = [number for number, slot in enumerate(slots) if slot >= 0 and bounds[number] < bounds[number + 1]]
    name, writers = "batch.slots" if saves is None else "batch.save_slots", dict[int, int]()
    for number in live:
        for slot in [slots[number]] if saves is None else saves[bounds[number] : bounds[number + 1]]:
            if slot in writers:
                raise InvalidInputError(f"{name} holds {slot} twice, but a slot can take only one state")
            if slot >= 0:
                writers[slot] = number
    for number in live:
        if writers.get(slots[number], number) != number and (batch.has_state is None or batch.has_state[number]):
            raise InvalidInputError(
                f"sequence {number} starts from slot {slots[number]}, "
                f"to which sequence {writers[slots[number]]} saves; save to another slot"
            )


def lost_states(rows: Tensor, state: Tensor, batch: StateBatch) -> Tensor:
    """The slots and bounds that `check_batch` finds out of range, without waiting for the device."""
    lost = [lost_writes(slots, len(state)) for slots in (batch.slots, batch.save_slots) if slots is not None]
    if (bounds := batch.cu_seqlens_q) is not None:
        lost += [bounds[:1] != 0, bounds[1:] < bounds[:-1], lost_writes(bounds, len(rows) + 1)]
    return torch.cat(lost)


def with_touched_states(arguments: Arguments) -> Arguments:
    """The same call on a pool that holds only slot 0 and the slots that it names."""
    pool, batch = arguments["state"], arguments["batch"]
    named = {name: slots for name in ("slots", "save_slots") if (slots := getattr(batch, name)) is not None}
    kept = torch.cat([batch.slots.new_zeros(1), *named.values()]).clamp(0, len(pool) - 1).unique()
    moved: dict[str, Any] = {
        name: torch.searchsorted(kept, slots.contiguous())
        .to(slots.dtype)
        .where((slots >= 0) & (slots < len(pool)), slots)
        for name, slots in named.items()
    }
    return {**arguments, "state": pool[kept], "batch": replace(batch, **moved)}
