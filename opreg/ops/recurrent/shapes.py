"""A `StateBatch` as tensors that a backend may index with. Nothing here reads a value on the host."""

from typing import NamedTuple

import torch
from torch import Tensor

from opreg.ops.kv_cache.shapes import CacheShape, harmless_writes
from opreg.ops.recurrent.batch import StateBatch


class Sequences(NamedTuple):
    """Each tensor is `[B + 1]`. The last sequence is the padding behind the batch's tokens."""

    begins: Tensor
    ends: Tensor
    slots: Tensor  # within the pool, even where the batch's is not
    is_live: Tensor  # the batch's slot is within the pool
    resumes: Tensor  # it is live, and starts from its slot's state
    fillers: Tensor  # the result of one that is not live: 0 for padding, and NaN for a bad slot

    @classmethod
    def of(cls, batch: StateBatch, tokens: int, pool: int) -> "Sequences":
        slots = torch.cat([batch.slots.long(), batch.slots.new_full((1,), -1, dtype=torch.int64)])
        bounds = torch.arange(len(slots), device=slots.device) if batch.cu_seqlens_q is None else batch.cu_seqlens_q
        ends = torch.cat([bounds[1:].long().clamp(0, tokens), slots.new_full((1,), tokens)]).cummax(dim=0).values
        is_live = (slots >= 0) & (slots < pool)
        resumes = is_live if batch.has_state is None else is_live & torch.cat([batch.has_state, is_live[-1:]])
        fillers = torch.where(slots < 0, 0.0, torch.nan)
        return cls(torch.cat([ends.new_zeros(1), ends[:-1]]), ends, slots * is_live, is_live, resumes, fillers)

    def of_tokens(self, tokens: int) -> "Sequences":
        """The same for each token: `[T]`."""
        numbers = torch.searchsorted(self.ends, torch.arange(tokens, device=self.ends.device), right=True)
        return Sequences(*(field[numbers] for field in self))

    def targets(self, batch: StateBatch) -> Tensor:
        """Of `of_tokens`: the slot for the state after each token, or -1. It may lie beyond the pool."""
        if batch.save_slots is not None:
            return batch.save_slots.long().where(self.is_live, -1)
        is_last = self.ends == torch.arange(1, len(self.ends) + 1, device=self.ends.device)
        return self.slots.where(self.is_live & is_last, -1)

    def filled(self, result: Tensor) -> Tensor:
        """Of `of_tokens`: `result` in the rows of live sequences, and the filler in the others."""
        shape = -1, *[1] * (result.dim() - 1)
        return result.where(self.is_live.view(shape), self.fillers.view(shape).to(result.dtype))


def store_states(pool: Tensor, slots: Tensor, states: Tensor) -> None:
    """`pool[slots] = states`, but for the slots that lie outside the pool."""
    rows, (places, _), any_valid = harmless_writes(slots, CacheShape(len(pool), 1, 1, 1))
    pool.index_put_((places,), states.index_select(0, rows).to(pool.dtype).where(any_valid, pool[0]))
