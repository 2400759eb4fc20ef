"""The parity matrix: operator x backend x device x dtype x case."""

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

from opreg.config.policy import Policy
from opreg.core import machine
from opreg.core.call import Call, named_tensors
from opreg.core.dtypes import dtype_name
from opreg.core.errors import InvalidInputError, NoBackendError, ParityError
from opreg.core.inputs import Inputs
from opreg.core.marks import check_writes
from opreg.core.spec import Arguments, Case, OpSpec
from opreg.runtime.backends.implementation import REFERENCE, Implementation
from opreg.runtime.dispatch import verification
from opreg.runtime.dispatch.comparison import bits
from opreg.runtime.dispatch.state import state
from opreg.runtime.operator import Operator, declarations
from opreg.runtime.operators import registry

Mode = Literal["eager", "on a side stream", "replayed from a graph"]


@dataclass(frozen=True)
class Outcome:
    status: Literal["passed", "declined", "failed"]
    error: float = 0.0
    reason: str = ""

    @classmethod
    def declined(cls, reason: str, spec: OpSpec, backend: str) -> "Outcome":
        """To decline is no fault, but an implementation that did not import or build has failed."""
        failure = _failure(spec, backend)
        return cls("failed", reason=failure) if failure else cls("declined", reason=reason)

    @classmethod
    def of(cls, error: Exception, spec: OpSpec, backend: str) -> "Outcome":
        if isinstance(error, NoBackendError) and (failure := _failure(spec, backend)):
            return cls("failed", reason=failure)
        kind = "" if isinstance(error, ParityError) else f"{type(error).__name__}: "
        return cls("failed", reason=f"{kind}{error}")


def _failure(spec: OpSpec, backend: str) -> str | None:
    return next(filter(None, map(state.catalog.failure, state.catalog.variants(spec, backend))), None)


@dataclass(frozen=True)
class Cell:
    """One case of one operator on one backend, device and dtype. It runs on each variant that takes it."""

    spec: OpSpec
    backend: str
    device: torch.device
    dtype: torch.dtype
    case: Case
    mode: Mode = "eager"

    @property
    def implementation(self) -> Implementation:
        """The backend's first variant."""
        return state.catalog.variants(self.spec, self.backend)[0]

    @property
    def row(self) -> tuple[str, str, str, str]:
        return (self.spec.name, self.backend, str(self.device), dtype_name(self.dtype))

    @property
    def column(self) -> str:
        return self.case.name if self.mode == "eager" else f"{self.case.name}, {self.mode}"

    def __str__(self) -> str:
        return "-".join([*self.row, self.column])

    def run(self) -> Outcome:
        try:
            with self._configured():
                reason, takers, arguments = self._ask()
                if takers and not _failure(self.spec, self.backend):
                    return Outcome("passed", error=max(self._largest_error(each, arguments) for each in takers))
        except Exception as error:  # one crashing kernel must not hide the other cells
            return Outcome.of(error, self.spec, self.backend)
        return Outcome.declined(reason, self.spec, self.backend)

    def is_declined(self) -> bool:
        """Builds and runs nothing."""
        with self._configured():
            return not self._ask()[1]

    def _configured(self) -> AbstractContextManager[None]:
        return registry.use(verify=False, check_indices=False, graph_safe=self.mode == "replayed from a graph")

    def _ask(self) -> tuple[str, list[Implementation], Arguments]:
        """Why the backend declines, if it does; the variants that take the case; and its arguments."""
        if reason := declines_all(self.spec, self.backend, self.device, self.dtype):
            return reason, [], {}
        arguments = self._arguments(seed=0)
        call, policy = self.spec.describe(arguments), state.policy().on(self.device)
        takers = [each for each in state.catalog.variants(self.spec, self.backend) if self._takes(each, policy, call)]
        why = state.selector(self.spec, self.backend).explain(policy, call)
        return why.rejected.get(self.backend, ""), takers, arguments

    def _takes(self, implementation: Implementation, policy: Policy, call: Call) -> bool:
        return state.selector(self.spec, self.backend, implementation.variant).choose(policy, call) is implementation

    def _arguments(self, seed: int) -> Arguments:
        return self.spec.bind(**self.case.make(Inputs(self.device, self.dtype, seed)))

    def _largest_error(self, implementation: Implementation, arguments: Arguments) -> float:
        operator = declarations[self.spec].operator(self.backend, implementation.variant)
        if self.case.bad_indices:
            self._expect_refusal(operator, arguments)
            if self.device.type == "cpu":
                return 0.0
        runs: dict[Mode, Callable[[Arguments], Any]] = {
            "eager": lambda copies: operator(**copies),
            "on a side stream": lambda copies: self._on_side_stream(operator, copies),
            "replayed from a graph": lambda copies: self._replayed(operator, copies),
        }
        if not self.spec.skips:
            return verification.against_reference(implementation, arguments, runs[self.mode])
        try:
            error = verification.against_reference(implementation, arguments, runs[self.mode])
        finally:
            is_reported = _is_reported()  # or the next cell would raise
        if is_reported != self.spec.skips(**arguments).any():
            raise ParityError(
                "it reports a lost write, but there is none" if is_reported else "a write was lost in silence"
            )
        return error

    def _expect_refusal(self, operator: Operator, arguments: Arguments) -> None:
        copies = verification.scratch_copy(self.spec, arguments)
        try:
            with registry.use(check_indices=True):
                operator(**copies)
        except InvalidInputError:
            verification.unchanged(copies, verification.scratch_copy(self.spec, arguments))
        else:
            raise ParityError("an index out of range was not refused")

    def _swap_contents(self, arguments: Arguments) -> Callable[[], None]:
        """Fill `arguments` from another seed; return the function that puts their contents back."""
        tensors = [bits(tensor) for _, tensor in named_tensors(arguments)]
        saved = [tensor.clone() for tensor in tensors]

        def fill(contents: list[torch.Tensor]) -> None:
            for tensor, content in zip(tensors, contents, strict=True):
                tensor.copy_(content)

        fill([bits(other) for _, other in named_tensors(self._arguments(seed=1))])
        return lambda: fill(saved)

    def _on_side_stream(self, operator: Operator, arguments: Arguments) -> Any:
        """The inputs arrive late on a busy stream, so a launch on any other stream reads stale ones."""
        operator(**self._arguments(seed=1))
        restore = self._swap_contents(arguments)
        torch.cuda.synchronize(self.device)
        with torch.cuda.stream(torch.cuda.Stream(self.device)):
            ballast = torch.ones(4096, 4096, device=self.device)
            for _ in range(8):
                ballast @ ballast
            restore()
            result = operator(**arguments)
        torch.cuda.synchronize(self.device)
        return result

    def _replayed(self, operator: Operator, arguments: Arguments) -> Any:
        """Captured on other contents, so whatever the backend read on the host is stale."""
        restore = self._swap_contents(arguments)
        operator(**arguments)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(self.device), torch.cuda.graph(graph, stream=torch.cuda.Stream(self.device)):
            result = operator(**arguments)
        restore()
        graph.replay()
        torch.cuda.synchronize(self.device)
        return result


def cells(
    ops: Collection[str] = (), backends: Collection[str] = (), devices: Collection[torch.device] = ()
) -> Iterator[Cell]:
    """The matrix, or the part of it that is named. By default it spans this machine's devices."""
    catalog, specs = state.catalog, state.catalog.specs()
    for name in backends:
        failure = catalog.backend(name).failure
        if name == REFERENCE or not any(catalog.variants(spec, name) for spec in specs.values()):
            raise NoBackendError(f"{name}: {failure or 'implements no operator'}")
    for spec in map(catalog.spec, ops or specs):
        for backend in backends or catalog.backends():
            if catalog.variants(spec, backend):
                for device in devices or machine.devices():
                    yield from _cells_on(spec, backend, device)


def declines_all(spec: OpSpec, backend: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """Why the backend declines every call on `device` in `dtype` here."""
    return machine.missing_device(device) or state.selector(spec).declines_all(backend, device, dtype)


def _is_reported() -> bool:
    try:
        check_writes()
    except InvalidInputError:
        return True
    return False


def _cells_on(spec: OpSpec, backend: str, device: torch.device) -> Iterator[Cell]:
    for dtype in spec.dtypes:
        declines_row = declines_all(spec, backend, device, dtype)
        for number, case in enumerate(spec.cases):
            if dtype in case.dtypes and (device.type == "cuda" or not case.large):
                yield (cell := Cell(spec, backend, device, dtype, case))
                if declines_row:
                    break  # one cell gives the reason for the whole row
                if device.type == "cuda" and (number == 0 or case.replay):
                    yield replace(cell, mode="on a side stream")
                    yield replace(cell, mode="replayed from a graph")
