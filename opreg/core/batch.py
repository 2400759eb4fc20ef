"""The sequences of one step of paged attention."""

from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import torch
from torch import Tensor

from opreg.core.call import Bundle


@dataclass(frozen=True, eq=False)
class PagedBatch(Bundle):
    """Where each sequence's keys lie, for all layers of one step. After changing a tensor, make a new one.

    block_table: [B, max_blocks]
    kv_lens: [B], the new tokens included
    cu_seqlens_q: [B + 1], where each sequence's queries begin and end; None for one query each
    max_q_len, max_kv_len: upper bounds that help a launch
    plans: where a backend keeps what it derives from this step, under keys that begin with its name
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
