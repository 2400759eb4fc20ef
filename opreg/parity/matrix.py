"""The parity matrix: operator x backend x device x dtype x case."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

from opreg.core import machine
from opreg.core.call import named_tensors
from opreg.core.dtypes import FLOATS, dtype_name
from opreg.core.errors import InvalidInputError, NoBackendError, ParityError
from opreg.core.inputs import Inputs
from opreg.core.spec import Arguments, Case
from opreg.runtime import verification
from opreg.runtime.comparison import bits
from opreg.runtime.implementation import Implementation
from opreg.runtime.operator import Operator
from opreg.runtime.registry import registry
from opreg.runtime.selection import Selector

Mode = Literal["eager", "on a side stream", "replayed from a graph"]


@dataclass(frozen=True)
class Outcome:
    status: Literal["passed", "declined", "failed"]
    error: float = 0.0
    reason: str = ""

    @classmethod
    def declined(cls, reason: str, backend: str) -> "Outcome":
        """To decline is no fault, but a backend that did not import or build has failed."""
        return cls("failed" if reason == registry._catalog.backends[backend].failure else "declined", 0.0, reason)

    @classmethod
    def of(cls, error: Exception, backend: str) -> "Outcome":
        if isinstance(error, NoBackendError) and (failure := registry._catalog.backends[backend].failure):
            return cls("failed", reason=failure)
        kind = "" if isinstance(error, ParityError) else f"{type(error).__name__}: "
        return cls("failed", reason=f"{kind}{error}")


@dataclass(frozen=True)
class Cell:
    """One case of one operator on one backend, device and dtype."""

    implementation: Implementation
    device: torch.device
    dtype: torch.dtype
    case: Case
    mode: Mode = "eager"

    @property
    def row(self) -> tuple[str, str, str, str]:
        return (self.implementation.spec.name, self.implementation.backend, str(self.device), dtype_name(self.dtype))

    @property
    def column(self) -> str:
        return self.case.name if self.mode == "eager" else f"{self.case.name}, {self.mode}"

    def __str__(self) -> str:
        return "-".join([*self.row, self.column])

    def run(self) -> Outcome:
        op, name = self.implementation.spec.name, self.implementation.backend
        operator = registry.get(op, backend=name)
        keys = {"verify": False, "check_indices": False, "graph_safe": self.mode == "replayed from a graph"}
        try:
            with registry.use(**keys):
                if not (reason := gap(self.implementation, self.device, self.dtype)):
                    arguments = self._arguments(seed=0)
                    if not (reason := operator.explain(**arguments).rejected.get(name)):
                        return Outcome("passed", error=self._largest_error(operator, arguments))
        except Exception as error:  # one crashing kernel must not hide the other cells
            return Outcome.of(error, name)
        return Outcome.declined(reason, name)

    def _arguments(self, seed: int) -> Arguments:
        return self.implementation.spec.bind(**self.case.make(Inputs(self.device, self.dtype, seed)))

    def _largest_error(self, operator: Operator, arguments: Arguments) -> float:
        if self.case.bad_indices:
            self._expect_refusal(operator, arguments)
            if self.device.type == "cpu":
                return 0.0
        runs: dict[Mode, Callable[[Arguments], Any]] = {
            "eager": lambda copies: operator(**copies),
            "on a side stream": lambda copies: self._on_side_stream(operator, copies),
            "replayed from a graph": lambda copies: self._replayed(operator, copies),
        }
        return verification.against_reference(self.implementation, arguments, runs[self.mode])

    def _expect_refusal(self, operator: Operator, arguments: Arguments) -> None:
        copies = verification.scratch_copy(self.implementation.spec, arguments)
        try:
            with registry.use(check_indices=True):
                operator(**copies)
        except InvalidInputError:
            verification.unchanged(copies, verification.scratch_copy(self.implementation.spec, arguments))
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
    catalog = registry._catalog
    for name in backends:
        catalog.check_backend(name)
        if not any(backend == name for _, backend in catalog.implementations):
            raise NoBackendError(f"{name}: {catalog.backends[name].failure or 'implements no operator'}")
    known = catalog.order()
    for spec in [catalog.spec(op) for op in ops or catalog.specs]:
        for backend in backends or known:
            if implementation := catalog.implementations.get((spec.name, backend)):
                for device in devices or machine.devices():
                    yield from _cells_on(implementation, device)


def gap(implementation: Implementation, device: torch.device, dtype: torch.dtype) -> str | None:
    """Why it can serve no call on `device` in `dtype` here."""
    selector = Selector(registry._catalog, implementation.spec)
    return machine.missing_device(device) or selector.objection(implementation.backend, device, dtype)


def _cells_on(implementation: Implementation, device: torch.device) -> Iterator[Cell]:
    for dtype in FLOATS:
        for number, case in enumerate(implementation.spec.cases):
            if dtype in case.dtypes and (device.type == "cuda" or not case.large):
                yield (cell := Cell(implementation, device, dtype, case))
                if gap(implementation, device, dtype):
                    break  # one cell gives the reason for the whole row
                if device.type == "cuda" and (number == 0 or case.replay):
                    yield replace(cell, mode="on a side stream")
                    yield replace(cell, mode="replayed from a graph")
