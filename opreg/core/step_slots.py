"""The positions and slots of a step's new tokens, for `PagedBatch.locate`."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from opreg.core.dtypes import INDICES
from opreg.core.errors import InvalidInputError
from opreg.core.validation import is_plain, need


def locate(
    table: Tensor, kv_lens: Tensor, bounds: Tensor | None, num_tokens: int, block_size: int
) -> tuple[Tensor, Tensor]:
    """No shape depends on a tensor's values, and only the CPU's checks read any."""
    _validate(table, kv_lens, bounds, num_tokens, block_size)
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
        block = table[sequence.clamp(max=sequences - 1), column.clamp(max=width - 1)].long()
    else:
        block = torch.full_like(token, -1)
    has_block = (column < width) & (block >= 0)
    if _can_read(table):
        _check_lengths(kv_lens, bounds, num_tokens)
        _check_blocks((is_real & ~has_block).nonzero(), sequence, position, block_size)
    return position, torch.where(is_real & has_block, block * block_size + position % block_size, -1)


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


def _can_read(tensor: Tensor) -> bool:
    if torch.compiler.is_compiling() or not tensor.is_cpu or not is_plain(tensor):
        return False
    return torch._C._len_torch_dispatch_stack() == 0 and not torch._C._are_functorch_transforms_active()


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
