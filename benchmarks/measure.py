"""One row: everyone is checked against the reference, then timed on the same inputs."""

import sys
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import cycle, islice
from statistics import median
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from benchmarks.peers import Peer, in_turn
from benchmarks.report import COPY, DEFAULT, baseline_of
from benchmarks.rows import DEVICE, LLAMA, TOLERANCE, Row
from opreg import Tolerance, registry
from opreg.runtime.backends.implementation import qualified
from opreg.runtime.dispatch.comparison import largest_error
from opreg.runtime.dispatch.state import state
from opreg.tuning.timing import Thunk, device_time, sets_needed

ROUNDS = 3  # in alternating orders. Each entrant's median counts, so one disturbed timing does not.
# An entrant's power draw slows the next one by up to a tenth, so the GPU rests before each on a large row.
HEAVY_FLOPS, LARGE_BYTES = 1e11, 1e8
REST = 0.1  # seconds


def ours(backend: str, op: str, a: SimpleNamespace) -> Thunk | None:
    """`backend` may name a variant, as in "cuda/general"."""
    name, _, variant = ("" if backend == DEFAULT else backend).partition("/")
    operator, arguments = registry.get(op, backend=name or None, variant=variant or None), vars(a)
    if operator.explain(**arguments).backend is None:
        return None
    if backend == "flashinfer":  # it declines a capture, which is safe here since no length changes
        implementation = state.catalog.variants(state.catalog.spec(op), backend)[0]
        return partial(implementation.bind(implementation.spec.describe(arguments)), **arguments)
    return partial(operator, **arguments)


@dataclass
class Problem:
    """A row's sets of inputs, and the result that is due on the first."""

    row: Row
    sets: list[SimpleNamespace]
    is_baseline: bool = False

    @classmethod
    def of(cls, row: Row, count: int) -> "Problem":
        return cls(row, [_arguments(row, seed) for seed in range(count)])

    def baseline(self) -> "Problem":
        return Problem(self.row, [_as_baseline(self.row, a) for a in self.sets], is_baseline=True)

    @cached_property
    def expected(self) -> list[Tensor]:
        return self.row.expected(self.sets[0]) if self.row.expected else self._afresh(partial(ours, "reference"))

    def check(self, kernel: Peer, first_call: Thunk, tolerance: Tolerance) -> float:
        """Raise ParityError, or return the first output's relative error."""
        outputs = self.row.outputs(self.sets[0], first_call) if self.row.expected else self._afresh(kernel)
        for output, wanted in zip(outputs, self.expected, strict=True):
            largest_error(self.row.name, output, wanted, tolerance)
        return float((outputs[0].float() - self.expected[0].float()).norm() / self.expected[0].float().norm())

    def _afresh(self, kernel: Peer) -> list[Tensor]:
        """The outputs of a call that changes its inputs."""
        a = _arguments(self.row, seed=0)
        a = _as_baseline(self.row, a) if self.is_baseline else a
        call = kernel(self.row.op, a)
        assert call
        return self.row.outputs(a, call)


@dataclass
class Entrant:
    """One kernel. A peer may enter several under its name, and is credited with the fastest."""

    name: str
    kernel: Peer
    problem: Problem
    tolerance: Tolerance = TOLERANCE
    calls: list[Thunk] = field(default_factory=list)  # one for each set, or none if it is out of the running
    times: list[float] = field(default_factory=list)
    error: float = 0.0

    def prepare(self) -> None:
        self.calls = [call for a in self.problem.sets if (call := self.kernel(self.problem.row.op, a))]

    def check(self) -> None:
        self.error = self.problem.check(self.kernel, self.calls[0], self.tolerance)

    def time(self) -> None:
        row = self.problem.row
        if row.flops > HEAVY_FLOPS or (not row.flops and row.moved_bytes > LARGE_BYTES):
            time.sleep(REST)
        self.times.append(_time(row, self.calls))


def measure(row: Row, backends: Collection[str], missing: dict[str, str]) -> dict[str, Any]:
    """Times in microseconds. The peers in `missing` are left out, and one that is not installed is added to it."""
    started, faults = time.perf_counter(), dict[str, str]()
    problem = Problem.of(row, min(sets_needed(row.moved_bytes) + bool(row.layers), row.most_sets))
    entrants = _entrants(problem, backends, missing)

    def each(action: Callable[[Entrant], None], among: Sequence[Entrant]) -> list[Entrant]:
        for entrant in among:
            with _disqualifying(entrant, missing, faults):
                action(entrant)
        return [entrant for entrant in among if entrant.calls]

    entrants = each(Entrant.check, each(Entrant.prepare, entrants))
    for number in range(ROUNDS):
        order = (-1) ** number
        entrants = each(Entrant.time, entrants[::order])[::order]
    if row.expected:  # again, since a plan or a workspace may have gone stale in the replays
        entrants = each(Entrant.check, entrants)

    times, errors = dict[str, float](), {}
    for entrant in entrants:
        if median(entrant.times) < times.get(entrant.name, torch.inf):
            times[entrant.name], errors[entrant.name] = median(entrant.times), entrant.error
    if not row.flops:
        buffers = [torch.empty(2, row.moved_bytes // 8, device=DEVICE).normal_() for _ in problem.sets]
        copies: list[Thunk] = [partial(buffer[0].copy_, buffer[1]) for buffer in buffers]
        times[COPY] = median(_time(row, copies) for _ in range(ROUNDS))
    facts = {"row": row.name, "kind": row.kind, "bytes": row.moved_bytes, "flops": row.flops, "peers": list(row.peers)}
    if DEFAULT in backends:
        choice = registry.get(row.op).explain(**vars(problem.sets[0]))
        facts["served_by"] = qualified(choice.backend, choice.variant)
    return facts | {"seconds": time.perf_counter() - started, "times": times, "errors": errors, "faults": faults}


def build(row: Row, backends: Collection[str]) -> None:
    """Call each backend once, which leaves its kernels in the build cache."""
    for entrant in _entrants(Problem.of(row, 1), backends, row.peers):
        with _disqualifying(entrant, {}, {}):
            entrant.prepare()
            for call in entrant.calls:
                call()


def _entrants(problem: Problem, backends: Collection[str], left_out: Collection[str]) -> list[Entrant]:
    row = problem.row
    entrants = [Entrant(backend, partial(ours, backend), problem, row.tolerance) for backend in backends]
    if row.baseline:
        baseline = problem.baseline()
        entrants += [Entrant(baseline_of(backend), partial(ours, backend), baseline) for backend in backends]
    for name, kernels in row.peers.items():
        entrants += [Entrant(name, kernel, problem, row.peer_tolerance) for kernel in kernels if name not in left_out]
    return entrants


@contextmanager
def _disqualifying(entrant: Entrant, missing: dict[str, str], faults: dict[str, str]) -> Iterator[None]:
    """A missing, wrong or crashing kernel gets no time."""
    try:
        yield
    except ImportError as error:
        entrant.calls = []
        missing[entrant.name] = str(error)
    except Exception as error:
        entrant.calls = []
        faults[entrant.name] = f"{type(error).__name__}: {str(error)[:300]}"
        print(f"{entrant.problem.row.name}: {entrant.name}: {faults[entrant.name]}", file=sys.stderr)


def _arguments(row: Row, seed: int) -> SimpleNamespace:
    torch.manual_seed(seed)
    return SimpleNamespace(**state.catalog.spec(row.op).bind(**row.make()))


def _as_baseline(row: Row, a: SimpleNamespace) -> SimpleNamespace:
    assert row.baseline
    return SimpleNamespace(**{**vars(a), **row.baseline(a)})


def _time(row: Row, calls: list[Thunk]) -> float:
    """After a product, it is what the calls add to the product's time."""
    if row.layers:  # opreg takes a call on the first cache for the start of a step
        calls = [calls[0], *islice(cycle(calls[1:]), row.layers - 1)]
    if not row.follows_a_product:
        return device_time(calls, DEVICE).median
    product = partial(torch.mm, LLAMA.normal(64, 4096), LLAMA.normal(4096, 4096), out=LLAMA.normal(64, 4096))
    both = device_time([in_turn(product, call) for call in calls], DEVICE).median
    return both - device_time([product] * len(calls), DEVICE).median
