"""The sequences of one step of paged attention."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from opreg.core.call import Bundle, named_tensors
from opreg.core.errors import InvalidInputError
from opreg.core.validation import naming
from opreg.ops.attention import step_lists


@dataclass(frozen=True, eq=False)
class PagedBatch(Bundle):
    """Where each sequence's keys lie, for all layers of one step. Its tensors may change in place.

    Attributes:
        block_table: `[B, max_blocks]`.
        kv_lens: `[B]`, the new tokens included.
        cu_seqlens_q: `[B + 1]`, where each sequence's queries begin and end; None for one query each.
        max_q_len, max_kv_len: Upper bounds that help a launch.
    """

    block_table: Tensor
    kv_lens: Tensor
    cu_seqlens_q: Tensor | None = None
    _: KW_ONLY
    max_q_len: int | None = None
    max_kv_len: int | None = None
    # A compiled graph passes only tensors and numbers. This one empty tensor carries `plans` through it.
    _token: list[Tensor] = field(default_factory=list, init=False, repr=False)
    _locate_tokens: ClassVar[Callable[..., tuple[Tensor, Tensor]]]  # the operator, which the runtime puts here

    def __post_init__(self) -> None:
        if not torch.compiler.is_compiling() and isinstance(self.kv_lens, Tensor):
            self._token.append(self.kv_lens.new_empty(0))

    @property
    def plans(self) -> dict[tuple[Any, ...], Any]:
        """Where a backend keeps what it derives from this step, under keys that begin with its name.

        It is emptied when the tensors' contents have changed. To see that, each access waits for the device, unless
        nothing is kept yet. A CUDA graph cannot wait, so nothing is kept during a capture.
        """
        if not self._token or (self.kv_lens.is_cuda and torch.cuda.is_current_stream_capturing()):
            return {}
        kept = vars(self._token[0])
        contents = torch.cat([tensor.flatten() for _, tensor in named_tensors(self.members())])
        plans: dict[tuple[Any, ...], Any] = kept.setdefault("plans", {})
        if plans and not ("contents" in kept and torch.equal(contents, kept["contents"])):
            plans.clear()
        kept["contents"] = contents
        return plans

    @property
    def unchecked_plans(self) -> dict[tuple[Any, ...], Any]:
        """Like `plans`, but it never waits and is never emptied. For a plan that its kernels check on the device."""
        return vars(self._token[0]).setdefault("unchecked_plans", {}) if self._token else {}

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
            sequence without keys. A token that has no block raises on the CPU. On a GPU it gets slot -1, and
            `opreg.check_writes` or a later call raises.

        Examples:
            >>> import opreg
            >>> batch = opreg.PagedBatch.from_lists([[7, 2], [5]], kv_lens=[6, 3], q_lens=[1, 3])
            >>> [each.tolist() for each in batch.locate(5, block_size=4)]
            [[5, 0, 1, 2, 0], [9, 20, 21, 22, -1]]
        """
        try:
            return PagedBatch._locate_tokens(self.block_table, self.kv_lens, self.cu_seqlens_q, num_tokens, block_size)
        except InvalidInputError as error:
            raise InvalidInputError(str(error).replace("locate_tokens: ", "PagedBatch.locate: ", 1)) from None
