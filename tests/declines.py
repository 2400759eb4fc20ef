"""Which parity cells each backend declines, on the CPU and on GPUs that need not be here.

Run as a script, it brings the table up to date.
"""

import os
from collections import defaultdict
from contextlib import nullcontext
from dataclasses import replace
from functools import cache

import torch

from opreg import Inputs
from opreg.core import machine
from opreg.core.dtypes import dtype_name
from opreg.core.spec import metadata_of
from opreg.runtime.dispatch.state import state
from support import DATA

TABLE = DATA / "declines.txt"
HEADER = "# backend | operator | what it declines | where. Written by `make declines`.\n"
GPUS = ("a100", "l40s", "h100", "b200", "rtx5090", "mi300x")
MACHINES = ("cpu", "interpreter", *GPUS)
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
NOT_ON_AMD = ("cuda", "flashinfer", "sdpa")


@cache
def pinned():
    table = defaultdict(set)
    for line in TABLE.read_text().splitlines()[1:]:
        *entry, names = line.split(" | ")
        for name in names.split():
            table[name].add(tuple(entry))
    return table


def found(name):
    """By the claims alone, so it does not matter which backends are installed."""
    device = torch.device("cuda:0" if name in GPUS else "cpu")
    backends = [
        backend
        for backend in state.catalog.backends()
        if (name in GPUS or (backend == "triton") == (name == "interpreter"))
        and not (name == "mi300x" and backend in NOT_ON_AMD)
    ]
    with machine.imagining(machine.KNOWN_GPUS[name]) if name in GPUS else nullcontext():
        return {
            (backend, spec.name, what)
            for spec in state.catalog.specs().values()
            for backend in backends
            for what in _declined(spec, state.catalog.variants(spec, backend), device)
        }


def is_expected(cell):
    """A backend that is not installed may decline anything."""
    unavailable = state.catalog.backend(cell.backend).unavailable
    if unavailable and unavailable(cell.device):
        return True
    if cell.device.type == "cpu":
        name = "interpreter" if cell.backend == "triton" else "cpu"
    else:  # the known GPU of the nearest architecture that is no newer
        older = [name for name in GPUS if machine.KNOWN_GPUS[name].sm <= machine.gpu_of(cell.device).sm]
        name = max(older, key=lambda name: machine.KNOWN_GPUS[name].sm)
    dtype, cases = dtype_name(cell.dtype), [cell.case.name]
    cases += [f"{cell.case.name}, in a graph"] * (cell.mode == "replayed from a graph")
    entries = [dtype, *cases, *(f"{case}, in {dtype}" for case in cases)]
    return any((cell.backend, cell.spec.name, what) in pinned()[name] for what in entries)


def _declined(spec, variants, device):
    variants = [each for each in variants if each.runs_on(device)]
    served = {dtype: [each for each in variants if not each.declines_all(device, dtype)] for dtype in spec.dtypes}
    yield from (dtype_name(dtype) for dtype, takers in served.items() if variants and not takers)
    for number, case in enumerate(spec.cases):
        dtypes = [dtype for dtype, takers in served.items() if takers and dtype in case.dtypes]
        is_captured = device.type == "cuda" and (number == 0 or case.replay)
        eager = []
        for capturing in [False, True][: 1 + is_captured] if device.type == "cuda" or not case.large else ():
            calls = {dtype: replace(_call(spec, number, dtype, device), capturing=capturing) for dtype in dtypes}
            declined = [d for d in dtypes if d not in eager and all(each.declines_call(calls[d]) for each in served[d])]
            what = case.name + ", in a graph" * capturing
            yield from [what] if declined and declined == dtypes else (f"{what}, in {dtype_name(d)}" for d in declined)
            eager = declined


def _call(spec, number, dtype, device):
    return metadata_of(spec, _arguments(spec, number, dtype), device)


@cache
def _arguments(spec, number, dtype):
    return spec.bind(**spec.cases[number].make(Inputs("meta", dtype)))


if __name__ == "__main__":
    table = pinned() | {name: found(name) for name in MACHINES if (name == "interpreter") == INTERPRETED}
    entries = sorted(set().union(*table.values()))
    lines = (" | ".join([*entry, " ".join(name for name in MACHINES if entry in table[name])]) for entry in entries)
    TABLE.write_text(HEADER + "".join(f"{line}\n" for line in lines))
