"""From measurements to rules: which backends and variants to try first, in which phase and at which token counts."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch

from opreg.config.schema import Rule
from opreg.core.dtypes import dtype_name
from opreg.parity.matrix import cells
from opreg.tuning.measure import Contest
from opreg.tuning.timing import Timing

MARGIN = 0.05  # the same kernel differs by about 3% between two cards of one kind

Vet = Callable[[str, str, torch.dtype], str | None]


@dataclass(frozen=True)
class Rejection:
    """A backend that is wrong, or broken, for an operator in a dtype."""

    op: str
    dtype: str
    backend: str
    reason: str


def decide(contests: Iterable[Contest], vet: Vet) -> tuple[list[Rule], list[Rejection]]:
    """The rules that the contests support. A backend that is wrong once is trusted at no token count,
    and in none of its variants.

    A rule also catches calls that were never timed, so a backend moves up only if `vet(op, backend, dtype)`
    finds no fault with it.
    """
    series = defaultdict(list)
    for contest in sorted(contests, key=lambda contest: contest.tokens):
        series[contest.op, contest.dtype].append(contest)
    rules, rejections = [], []
    for (op, dtype), group in series.items():
        wrong = _faults(group, vet)
        for phase in dict.fromkeys(contest.phase for contest in group):
            rules += _rules([contest for contest in group if contest.phase == phase], wrong)
        rejections += [Rejection(op, dtype_name(dtype), *fault) for fault in wrong.items()]
    return rules, rejections


def failed_case(device: torch.device, op: str, backend: str, dtype: torch.dtype) -> str | None:
    """The first of the operator's parity cases, the huge ones aside, that the backend gets wrong."""
    for cell in cells([op], [backend], [device]):
        if cell.dtype == dtype and not cell.case.large and (outcome := cell.run()).status == "failed":
            return f"case {cell.column!r}: {outcome.reason}"
    return None


def beats(challenger: Timing, holder: Timing) -> bool:
    return holder.median - challenger.median > max(MARGIN * holder.median, holder.noise + challenger.noise)


def _backend(entrant: str) -> str:
    return entrant.partition("/")[0]


def _faults(group: Sequence[Contest], vet: Vet) -> dict[str, str]:
    outcomes = [(name, entry.outcome) for contest in group for name, entry in contest.entries.items()]
    wrong = {_backend(name): outcome.reason for name, outcome in reversed(outcomes) if outcome.status == "failed"}
    vetted: set[str] = set()
    while risers := {_backend(name) for contest in group for name in _ranking(contest, wrong)[1]} - vetted:
        vetted.add(name := min(risers))
        if fault := vet(group[0].op, name, group[0].dtype):
            wrong[name] = fault
    return wrong


def _ranking(contest: Contest, wrong: Collection[str]) -> tuple[list[str], set[str]]:
    """The built-in order, in which each backend has passed those that it clearly beats; and who moved up."""
    order: list[str] = []
    risers = set()
    for name, entry in contest.entries.items():
        if _backend(name) in wrong:
            continue
        place = len(order)
        for index in reversed(range(len(order))):
            if holder := contest.entries[order[index]].timing:
                if not (entry.timing and beats(entry.timing, holder)):
                    break
                place = index
                risers.add(name)
        order.insert(place, name)
    return order, risers


def _preference(contest: Contest, wrong: Collection[str]) -> tuple[str, ...]:
    """The fewest names, the winner's among them, that put the ranking in force.

    If a backend is wrong, all the others are named, so that none that could serve stands behind it.
    """
    ranking = _ranking(contest, wrong)[0]
    winner = next((i for i, name in enumerate(ranking) if contest.entries[name].timing), 0)
    for count in range(winner + 1, len(ranking)):
        if list(dict.fromkeys([*ranking[:count], *contest.entries])) == ranking and not wrong:
            return tuple(ranking[:count])
    return tuple(ranking)


def _rules(group: Sequence[Contest], wrong: Collection[str]) -> list[Rule]:
    """A rule for each run of equal preferences. Two runs meet at the geometric mean of their token counts."""
    preferences = [_preference(contest, wrong) for contest in group]
    borders = [math.isqrt(a.tokens * b.tokens) for a, b in pairwise(group)]
    scope: dict[str, Any] = {"op": group[0].op, "dtype": dtype_name(group[0].dtype), "phase": group[0].phase}
    rules, low = [], 0
    for prefer, following, high in zip(preferences, [*preferences[1:], None], [*borders, None], strict=True):
        if prefer != following and (high is None or high >= low):
            if prefer:
                rules.append(Rule.model_construct(**scope, min_tokens=low, max_tokens=high, prefer=prefer))
            low = (high or 0) + 1
    return rules
