"""The sequences of one step of recurrent layers."""

from dataclasses import KW_ONLY, dataclass

from torch import Tensor

from opreg.core.call import Bundle


@dataclass(frozen=True, eq=False)
class StateBatch(Bundle):
    """Where each sequence's tokens and state lie, for all recurrent layers of a step. Its tensors may change in place.

    Attributes:
        slots: `[B]`, each sequence's place in the pool of states. A negative slot is padding.
        cu_seqlens_q: `[B + 1]`, where each sequence's tokens begin and end; None for one token each.
        has_state: Bool `[B]`. Where it is false, the state starts at 0, whatever the slot holds.
        save_slots: `[T]`. With it, `slots` is only read, and the state after token `t` goes to `save_slots[t]` unless
            that is negative.
    """

    slots: Tensor
    cu_seqlens_q: Tensor | None = None
    _: KW_ONLY
    has_state: Tensor | None = None
    save_slots: Tensor | None = None
