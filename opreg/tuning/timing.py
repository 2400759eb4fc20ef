"""How long a call takes. `opreg tune`, `opreg bench` and the benchmarks all measure with this."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import torch

from opreg.core.errors import NoBackendError

COLD_BYTES = 256_000_000  # five times an H100's L2 cache
REPLAYS = 20
EAGER_LOOP, EAGER_ROUNDS = 300, 7
PATIENCE = 0.25  # seconds; on the wall clock, slow calls get shorter loops and fewer rounds
FEWEST_ROUNDS = 5

Thunk = Callable[[], object]


@dataclass(frozen=True)
class Timing:
    """Microseconds per call."""

    median: float
    noise: float  # the samples' interquartile range
    captured: bool = False  # replayed from a CUDA graph, so without the host's share

    @classmethod
    def of(cls, samples: Sequence[float], captured: bool = False) -> "Timing":
        low, median, high = statistics.quantiles(samples, n=4, method="inclusive")
        return cls(median, high - low, captured)


def sets_needed(bytes_per_call: float) -> int:
    """How many sets of inputs to take turns with, so that none is still in the device's cache."""
    return min(max(math.ceil(COLD_BYTES / max(bytes_per_call, 1)), 2), 64)


def device_time(calls: Sequence[Thunk], device: torch.device | str, *, capture: bool = True) -> Timing:
    """Time `calls`, which do the same work on different inputs. Each runs once beforehand, to build.

    On a GPU they are replayed from one CUDA graph. The wall clock times them elsewhere, and when their
    backend declines the capture. Pass `capture=False` for foreign code that synchronises: torch does not
    recover from a capture that breaks.
    """
    device = torch.device(device)
    _wall(calls, device)
    if capture and device.type == "cuda":
        with suppress(NoBackendError), torch.cuda.device(device):
            return _replayed(calls, device)
    deadline, samples = time.perf_counter() + PATIENCE, list[float]()
    while len(samples) < FEWEST_ROUNDS or (len(samples) < REPLAYS and time.perf_counter() < deadline):
        samples.append(_wall(calls, device))
    return Timing.of(samples)


def eager_time(call: Thunk, device: torch.device | str) -> Timing:
    """The wall time of `call` in a loop, the host's share included."""
    device = torch.device(device)
    call()
    once = min(_wall([call], device) for _ in range(3))
    loop = [call] * min(EAGER_LOOP, math.ceil(PATIENCE * 1e6 / once))
    return Timing.of([_wall(loop, device) for _ in range(EAGER_ROUNDS)])


def _wall(calls: Sequence[Thunk], device: torch.device) -> float:
    wait = torch.get_device_module(device).synchronize
    wait(device)
    start = time.perf_counter()
    for call in calls:
        call()
    wait(device)
    return (time.perf_counter() - start) * 1e6 / len(calls)


def _replayed(calls: Sequence[Thunk], device: torch.device) -> Timing:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.Stream(device)):
        for call in calls:
            call()
    spans = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(REPLAYS)]
    for _ in range(3):  # these also keep the device busy while the timed replays are queued
        graph.replay()
    for start, end in spans:
        start.record()
        graph.replay()
        end.record()
    torch.cuda.synchronize(device)
    return Timing.of([start.elapsed_time(end) * 1e3 / len(calls) for start, end in spans], captured=True)
