"""Where a step's new tokens stand, in their sequences and in a paged cache. No index is read on the host."""

import torch
from torch import Tensor
from torch.nn.functional import pad


def locate_tokens(
    block_table: Tensor, kv_lens: Tensor, cu_seqlens_q: Tensor | None, num_tokens: int | None, block_size: int
) -> tuple[Tensor, Tensor]:
    """Find each new token's position in its sequence and its slot in the cache. `PagedBatch.locate` calls this.

    Args:
        block_table: Integers `[B, max_blocks]`.
        kv_lens: Integers `[B]`, the new tokens included. A sequence without keys is padding.
        cu_seqlens_q: Integers `[B + 1]`, where each sequence's new tokens begin and end; None for one each.
        num_tokens: The rows of the query, or None for `B`. Those beyond the batch's tokens are padding.
        block_size: The cache's.

    Returns:
        Positions and slots, int64 `[num_tokens]`. Padding gets position 0 and slot -1.

    Examples:
        >>> import torch, opreg
        >>> table, kv_lens = torch.tensor([[7, 2], [5, -1]]), torch.tensor([6, 3])
        >>> [each.tolist() for each in opreg.locate_tokens(table, kv_lens, None, 3, 4)]
        [[5, 2, 0], [9, 22, -1]]
    """
    num_tokens = count_rows(kv_lens, num_tokens)
    token, ends = torch.arange(num_tokens, device=kv_lens.device), ends_of(cu_seqlens_q, kv_lens)
    sequence = torch.searchsorted(ends, token, right=True)
    # Padding rows belong to one more sequence, which has no keys and so no positions.
    position = pad(kv_lens - ends, (0, 1), value=-num_tokens)[sequence] + token
    block = block_at(block_table, sequence, position, block_size, missing=-1)
    return position.clamp(min=0), torch.where(block >= 0, block * block_size + position % block_size, -1)


def count_rows(kv_lens: Tensor, num_tokens: int | None) -> int:
    return kv_lens.shape[0] if num_tokens is None else num_tokens


def empty_places(kv_lens: Tensor, num_tokens: int | None, **_: object) -> tuple[Tensor, Tensor]:
    """Room for the results of `locate_tokens`."""
    positions = kv_lens.new_empty(count_rows(kv_lens, num_tokens), dtype=torch.int64)
    return positions, torch.empty_like(positions)


def ends_of(bounds: Tensor | None, lengths: Tensor) -> Tensor:
    """Where each sequence's rows end. Without bounds, each has one."""
    if bounds is None:
        return torch.arange(1, lengths.shape[0] + 1, device=lengths.device)
    return bounds[1:].long().contiguous()


def block_at(table: Tensor, sequence: Tensor, position: Tensor, block_size: int, missing: int) -> Tensor:
    """The table's entry for each position, or `missing` for one that lies outside the table."""
    if not table.numel():
        return torch.full_like(position, missing)
    column = position // block_size
    inside = column.clamp(0, table.shape[1] - 1)
    return table[sequence.clamp(max=table.shape[0] - 1), inside].long().masked_fill(inside != column, missing)
