"""The positions and slots of a step's new tokens, for `PagedBatch.locate`."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from opreg.core.definitions import define
from opreg.core.dtypes import INDICES
from opreg.core.errors import InvalidInputError
from opreg.core.marks import marks
from opreg.core.validation import is_plain, naming, need

NAME = "PagedBatch.locate"


def locate(
    table: Tensor, kv_lens: Tensor, bounds: Tensor | None, num_tokens: int, block_size: int
) -> tuple[Tensor, Tensor]:
    """No shape depends on a tensor's values, and only the CPU's checks read any."""
    try:  # not `naming`, which torch.compile would have to trace
        _validate(table, kv_lens, bounds, num_tokens, block_size)
    except InvalidInputError as error:
        raise InvalidInputError(f"{NAME}: {error}") from None
    sequences, width = table.shape
    token = torch.arange(num_tokens, device=table.device)
    ends = torch.arange(1, sequences + 1, device=table.device) if bounds is None else bounds[1:].long().contiguous()
    sequence = torch.searchsorted(ends, token, right=True)
    # Padding rows belong to one more sequence, which has no keys and so no positions.
    position = pad(kv_lens - ends, (0, 1), value=torch.iinfo(torch.int32).min)[sequence] + token
    is_real = position >= 0
    position = position.clamp(min=0)
    column = position // block_size
    if table.numel():
        block = table[sequence.clamp(max=sequences - 1), column.clamp(max=width - 1)]
    else:
        block = torch.full_like(token, -1)
    has_slot = is_real & (column < width) & (block >= 0)
    slots = torch.where(has_slot, position.add(block - column, alpha=block_size), -1)
    found = slots, is_real, sequence, position, kv_lens, bounds, block_size
    if _is_traced(table):
        return position, _checked_in_a_graph(*found)
    _check(*found)
    return position, slots


def _validate(table: Tensor, kv_lens: Tensor, bounds: Tensor | None, num_tokens: int, block_size: int) -> None:
    for name, count, least in (("num_tokens", num_tokens, 0), ("block_size", block_size, 1)):
        is_int = isinstance(count, (int, torch.SymInt)) and not isinstance(count, bool)
        need(is_int and count >= least, name, count, "an int, at least {}", least)
    if not (isinstance(table, Tensor) and table.dim() == 2 and table.dtype in INDICES):
        raise InvalidInputError("block_table must be an int32 or int64 tensor [B, max_blocks]")
    for name, tensor, extra in [("kv_lens", kv_lens, 0), *([] if bounds is None else [("cu_seqlens_q", bounds, 1)])]:
        size = table.shape[0] + extra
        fits = isinstance(tensor, Tensor) and tensor.dtype in INDICES and tensor.shape == (size,)
        if not (fits and tensor.device == table.device):
            raise InvalidInputError(
                f"{name} must be an int32 or int64 tensor [{size}] on {table.device}, like block_table"
            )


def _is_traced(tensor: Tensor) -> bool:
    if torch.compiler.is_compiling() or not is_plain(tensor) or torch._C._is_tracing():
        return True
    return torch._C._len_torch_dispatch_stack() > 0 or torch._C._are_functorch_transforms_active()


def _check(
    slots: Tensor,
    is_real: Tensor,
    sequence: Tensor,
    position: Tensor,
    kv_lens: Tensor,
    bounds: Tensor | None,
    block_size: int,
) -> None:
    """Each new token of a sequence that has keys must get a slot. Only the CPU can raise at once."""
    if slots.is_cpu:
        with naming(NAME):
            _check_lengths(kv_lens, bounds, len(slots))
            _check_blocks((is_real & (slots < 0)).nonzero(), sequence, position, block_size)
    else:
        due = kv_lens.bool() if bounds is None else bounds.diff().abs() * kv_lens.bool()
        marks.leave(NAME, due.sum() != (slots >= 0).sum())


def _checked(slots: Tensor, *others: Any) -> Tensor:
    _check(slots, *others)
    return slots.clone()


# It returns the slots, so that a compiler keeps the check for as long as they are used.
_checked_in_a_graph = define(
    "checked_slots",
    "Tensor slots, Tensor is_real, Tensor sequence, Tensor position, Tensor kv_lens, Tensor? bounds, SymInt block_size",
    1,
    _checked,
    lambda slots, *_: torch.empty_like(slots),
)


def _check_lengths(kv_lens: Tensor, bounds: Tensor | None, num_tokens: int) -> None:
    q_lens = torch.ones_like(kv_lens) if bounds is None else bounds.diff()
    if bounds is not None and (bounds[0] != 0 or (q_lens < 0).any()):
        raise InvalidInputError("cu_seqlens_q must rise from 0")
    tokens = int(q_lens.sum())
    need(num_tokens >= tokens, "num_tokens", num_tokens, "at least the batch's {} new tokens", tokens)
    for short in ((kv_lens < q_lens) & (kv_lens != 0)).nonzero()[:1, 0].tolist():
        need(False, f"kv_lens[{short}]", int(kv_lens[short]), f"0, or at least its {int(q_lens[short])} new tokens")


def _check_blocks(homeless: Tensor, sequence: Tensor, position: Tensor, size: int) -> None:
    if len(homeless):
        first = homeless[0]
        where = f"position {int(position[first])}, in blocks of {size}"
        raise InvalidInputError(f"sequence {int(sequence[first])} has no block for {where}")
