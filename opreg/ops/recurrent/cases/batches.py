"""The batches on which both operators are tested. Each operator's maker takes a `Step`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from opreg.core.inputs import Inputs
from opreg.core.spec import Arguments, Case
from opreg.ops.makers import misaligned, spread
from opreg.ops.recurrent.batch import StateBatch
from opreg.ops.workload import Workload


@dataclass(frozen=True)
class Step:
    lengths: Sequence[int] = (1, 20, 3)
    slots: Sequence[int] | None = None  # by default, the pool's last ones in reverse
    fresh: Sequence[int] = ()  # the sequences without a state
    saves: Mapping[int, int] | None = None  # by token
    padding: int = 0
    index: torch.dtype = torch.int32
    spare_slots: int = 2

    @classmethod
    def of(cls, model: Workload) -> "Step":
        """Decodes up to 256 tokens, and beyond that one prompt."""
        return cls([model.queries] * model.tokens if model.tokens <= 256 else [model.tokens])

    @property
    def tokens(self) -> int:
        return sum(self.lengths) + self.padding

    def batch(self, inputs: Inputs) -> StateBatch:
        numbers = range(len(self.lengths))
        bounds = [0, *accumulate(self.lengths)] if self.padding or set(self.lengths) != {1} else None
        saves = None if self.saves is None else [self.saves.get(token, -1) for token in range(self.tokens)]
        return StateBatch(
            inputs.indices(self._slots(), self.index),
            None if bounds is None else inputs.indices(bounds, self.index),
            has_state=inputs.tensor([b not in self.fresh for b in numbers], torch.bool) if self.fresh else None,
            save_slots=None if saves is None else inputs.indices(saves, self.index),
        )

    def pool(self, inputs: Inputs, shape: Sequence[int], dtype: torch.dtype | None, std: float = 1.0) -> Tensor:
        """The slots of sequences without a state hold NaN."""
        pool = inputs.normal(len(self.lengths) + self.spare_slots, *shape, std=std, dtype=dtype)
        for number in self.fresh:
            pool[self._slots()[number]] = torch.nan
        return pool

    def _slots(self) -> Sequence[int]:
        last = len(self.lengths) + self.spare_slots - 1
        return [last - number for number in range(len(self.lengths))] if self.slots is None else self.slots


DECODES = Step((1, 1, 1))
MIXED = Step((1, 130, 0, 9, 8, 64, 2), fresh=(3, 4), padding=3)
# Each sequence's first draft overwrites the state from which it starts, as in vLLM.
DRAFTS = Step((3, 2), slots=(4, 1), saves={0: 4, 1: 0, 2: 6, 3: 1, 4: 2}, spare_slots=5)
# Both start from one prefix. They save inside a chunk, at its end and at their own end.
PREFIXES = Step((150, 70), slots=(0, 0), saves={0: 1, 30: 2, 63: 3, 100: 4, 149: 5, 219: 6}, spare_slots=6)


def shared_cases(make: Callable[..., Arguments]) -> tuple[Case, ...]:
    def on(name: str, step: Step, **options: Any) -> Case:
        return Case(name, partial(make, step=step), **options)

    beyond = 2**32 + 1
    return (
        Case("plain", make),
        on("decodes", DECODES, replay=True),
        on("decodes with padding and a new sequence", Step((1, 1, 1, 1), slots=(0, -1, 3, -7), fresh=(2,))),
        on("only padding", Step((1, 1), slots=(-1, -1))),
        on("decodes that save elsewhere", replace(DECODES, slots=(0, 0, 1), saves={0: 2, 2: 1})),
        on("prompts and decodes", MIXED, replay=True),
        on("a prompt that is padding", Step((40, 20), slots=(-1, 0), index=torch.int64)),
        on("draft tokens", DRAFTS, replay=True),
        on("saved prefixes", PREFIXES),
        on("a prompt that saves to its own slot", Step((90,), slots=(1,), saves={70: 1, 89: 0})),
        on("nothing saved", Step((20, 1), saves={})),
        on("an empty sequence keeps its slot", Step((0, 2), fresh=(0,))),
        on("a slot beyond the pool", Step((1, 1, 1), slots=(0, 5, beyond), index=torch.int64), bad_indices=True),
        on("a prompt's slot beyond the pool", Step((20, 30, 2), slots=(5, 1, 2**31 - 1)), bad_indices=True),
        on("a save beyond the pool", Step((2, 40), saves={0: 4, 1: 0, 20: 99, 41: 1}), bad_indices=True),
        on("zero tokens", Step(())),
        on("no sequences", Step((), padding=20)),
        on("300 short sequences", Step([number % 23 for number in range(300)]), large=True),
        Case("misaligned", misaligned(partial(make, step=Step((1, 70), fresh=(0,))))),
        Case("gaps between elements", spread(partial(make, step=replace(PREFIXES, padding=1)))),
        Case("gaps in decodes", spread(partial(make, step=DECODES))),
    )


def in_a_huge_pool(make: Callable[..., Arguments]) -> Case:
    """Its slots lie 2**29 elements apart."""

    def moved(inputs: Inputs) -> Arguments:
        arguments = make(inputs, state_dtype=None)
        pool = arguments["state"]
        wide = inputs.empty(len(pool), 2**29 + 64)[:, : pool[0].numel()]
        return arguments | {"state": wide.view(pool.shape).copy_(pool)}

    return Case("past 32-bit offsets", moved, dtypes=[torch.float16], large=True)
