"""The sequences of one step of paged attention."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Self

import torch
from torch import Tensor

from opreg.core import step_lists, step_slots
from opreg.core.call import Bundle
from opreg.core.errors import InvalidInputError
from opreg.core.validation import naming


@dataclass(frozen=True, eq=False)
class PagedBatch(Bundle):
    """Where each sequence's keys lie, for all layers of one step. After changing a tensor, make a new one.

    Attributes:
        block_table: `[B, max_blocks]`.
        kv_lens: `[B]`, the new tokens included.
        cu_seqlens_q: `[B + 1]`, where each sequence's queries begin and end; None for one query each.
        max_q_len, max_kv_len: Upper bounds that help a launch.
        plans: Where a backend keeps what it derives from this step, under keys that begin with its name.
    """

    block_table: Tensor
    kv_lens: Tensor
    cu_seqlens_q: Tensor | None = None
    _: KW_ONLY
    max_q_len: int | None = None
    max_kv_len: int | None = None
    plans: dict[tuple[Any, ...], Any] = field(default_factory=dict, init=False, repr=False)
    # A compiled graph passes only tensors and numbers. This one empty tensor carries `plans` through it.
    _token: list[Tensor] = field(default_factory=list, init=False, repr=False)

    def __post_init__(self) -> None:
        if not torch.compiler.is_compiling() and isinstance(self.kv_lens, Tensor):
            self._token.append(token := self.kv_lens.new_empty(0))
            vars(token)["plans"] = self.plans

    @classmethod
    def from_lists(
        cls,
        block_ids: Sequence[Sequence[int]],
        kv_lens: Sequence[int],
        q_lens: Sequence[int] | None = None,
        *,
        device: torch.device | str | None = None,
    ) -> Self:
        """Make a step's batch from a scheduler's lists, with its hints, in one transfer that does not block.

        Args:
            block_ids: Each sequence's blocks, in the order of its tokens.
            kv_lens: Each sequence's number of keys, the new tokens included.
            q_lens: Each sequence's number of new tokens; None for one each.
            device: By default, torch's default device.

        Examples:
            >>> import opreg
            >>> batch = opreg.PagedBatch.from_lists([[7, 2], [5]], kv_lens=[6, 3], q_lens=[1, 3])
            >>> batch.block_table.tolist(), batch.cu_seqlens_q.tolist()
            ([[7, 2], [5, -1]], [0, 1, 4])
        """
        with naming("PagedBatch.from_lists"):
            step = step_lists.pack(block_ids, kv_lens, q_lens)
        words, device = step.words, torch.get_default_device() if device is None else torch.device(device)
        if device.type == "cuda":
            words = words.pin_memory()
        table, lengths, bounds = step.unpack(words.to(device, non_blocking=True))
        return cls(table, lengths, bounds, max_q_len=step.max_q_len, max_kv_len=step.max_kv_len)

    def locate(self, num_tokens: int, block_size: int) -> tuple[Tensor, Tensor]:
        """Each new token's position in its sequence and its slot in the cache, computed on the batch's device.

        Args:
            num_tokens: The rows of the query. Those beyond the batch's tokens are padding.
            block_size: The cache's.

        Returns:
            Positions and slots, int64 `[num_tokens]`. Padding gets position 0 and slot -1, and so does the row of a
            sequence without keys. A token that has no block raises in an eager call on the CPU. On a GPU, or when
            compiled or traced, it gets slot -1.

        Examples:
            >>> import opreg
            >>> batch = opreg.PagedBatch.from_lists([[7, 2], [5]], kv_lens=[6, 3], q_lens=[1, 3])
            >>> [each.tolist() for each in batch.locate(5, block_size=4)]
            [[5, 0, 1, 2, 0], [9, 20, 21, 22, -1]]
        """
        try:  # not `naming`, which torch.compile would have to trace
            return step_slots.locate(self.block_table, self.kv_lens, self.cu_seqlens_q, num_tokens, block_size)
        except InvalidInputError as error:
            raise InvalidInputError(f"PagedBatch.locate: {error}") from None
