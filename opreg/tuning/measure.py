"""Checking, then timing, each backend on the calls that a model makes."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean

import torch

from opreg.core.call import Call, Phase, named_tensors
from opreg.core.errors import InvalidInputError
from opreg.core.inputs import Inputs
from opreg.core.spec import Arguments, OpSpec
from opreg.ops.workload import Workload
from opreg.parity.matrix import Outcome, declines_all
from opreg.runtime.dispatch import verification
from opreg.runtime.dispatch.state import state
from opreg.runtime.operators import registry
from opreg.tuning.timing import Timing, device_time, eager_time, sets_needed


@dataclass(frozen=True)
class Entry:
    """How one backend did. Only one that passed has times."""

    outcome: Outcome
    timing: Timing | None = None
    eager: Timing | None = None


@dataclass(frozen=True)
class Contest:
    """The backends or variants on one operator, dtype, phase and token count, in the built-in order."""

    op: str
    dtype: torch.dtype
    tokens: int
    entries: dict[str, Entry]
    phase: Phase | None = None


@dataclass(frozen=True)
class Step:
    """One operator's share of one step of a model: a call for each kind of layer."""

    spec: OpSpec
    device: torch.device
    dtype: torch.dtype
    workloads: Sequence[Workload]

    def calls(self) -> list[Arguments]:
        """Empty if the model has no use for the operator."""
        if self.spec.workload is None:
            return []
        calls = []
        for workload in self.workloads:
            try:
                arguments = self.spec.workload(Inputs(self.device, self.dtype), workload)
            except RuntimeError as error:  # how torch reports a lack of memory, on every device
                cause = f"cannot make the inputs for {workload.tokens} tokens: {error}"
                raise InvalidInputError(f"{self.spec.name}: {cause}") from error
            if arguments is not None:
                calls.append(self.spec.bind(**arguments))
        return calls

    def contest(self, backends: Collection[str] = (), *, eager: bool = False, variants: bool = False) -> Contest | None:
        """Measure `backends`, by default all that the config leaves enabled and that can run here.

        `variants` adds those of a backend's kernels that take the calls, but that it would not choose itself.
        """
        if not (calls := self.calls()):
            return None
        largest = max(map(self.spec.describe, calls), key=self.spec.count_tokens)
        with registry.use(verify=False, check_indices=False), torch.no_grad():
            entries = {name: self._entry(name, calls, eager) for name in self._entrants(backends, largest, variants)}
        phase = self.spec.phase(largest) if self.spec.phase else None
        return Contest(self.spec.name, largest.dtype, self.spec.count_tokens(largest), entries, phase)

    def _entrants(self, named: Collection[str], call: Call, variants: bool) -> list[str]:
        """A backend's own name stands for the variant that it would choose."""
        policy, entrants = state.policy().on(self.device), []
        for each in state.selector(self.spec).order(policy.built_in(), call):
            is_disabled = {each.backend, each.name}.intersection(policy["disable"])
            is_able = not (is_disabled or declines_all(self.spec, each.backend, self.device, call.dtype))
            if each.implementation and (each.backend in named if named else is_able):
                chosen = state.selector(self.spec, each.backend).choose(policy, call)
                if chosen in (None, each.implementation) or not variants:
                    entrants.append(each.backend)
                elif state.selector(self.spec, each.backend, each.implementation.variant).choose(policy, call):
                    entrants.append(each.name)
        return list(dict.fromkeys(entrants))

    def _entry(self, name: str, calls: list[Arguments], eager: bool) -> Entry:
        backend, _, variant = name.partition("/")
        operator = registry.get(self.spec.name, backend=backend, variant=variant or None)
        for arguments in calls:
            if reason := operator.explain(**arguments).rejected.get(backend):
                return Entry(Outcome.declined(reason, self.spec, backend))
        try:
            error = max(operator.check(**arguments) for arguments in calls)
            timings, eager_timings = [], []
            for arguments in calls:
                size = sum(tensor.nbytes for _, tensor in named_tensors(arguments))
                copies = (verification.scratch_copy(self.spec, arguments) for _ in range(sets_needed(size)))
                thunks = [partial(operator, **copy) for copy in copies]
                timings.append(device_time(thunks, self.device))
                eager_timings += [eager_time(thunks[0], self.device)] if eager else []
        except torch.OutOfMemoryError:
            return Entry(Outcome("declined", reason="out of memory"))
        except Exception as fault:  # a kernel that crashes loses, and the others go on
            return Entry(Outcome.of(fault, self.spec, backend))
        return Entry(Outcome("passed", error), _mean(timings), _mean(eager_timings) if eager else None)


def _mean(timings: list[Timing]) -> Timing:
    median, noise = fmean(t.median for t in timings), fmean(t.noise for t in timings)
    return Timing(median, noise, all(t.captured for t in timings))
