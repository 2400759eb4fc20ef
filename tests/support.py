"""What tests in several folders share: where to run, and on which backends."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from opreg import Inputs, NoBackendError, registry
from opreg.runtime.dispatch.state import state

ROOT = Path(__file__).parent.parent
DATA = ROOT / "tests" / "data"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def marks_for(backend, device):
    if torch.device(device).type == "cuda":
        return [pytest.mark.gpu]
    return [pytest.mark.interpreter] if backend == "triton" else []


def implementations(op):
    """Each backend's first variant of the operator, in the built-in order, without the reference."""
    found = {name: state.catalog.variants(state.catalog.spec(op), name) for name in state.catalog.backends()}
    return {backend: variants[0] for backend, variants in found.items() if variants}


def targets(op, *, interpreter=False):
    """A pytest parameter `(backend, device)` for each pair that `op` is registered for."""
    return [
        pytest.param(backend, device, marks=marks_for(backend, device), id=f"{backend}-{device}")
        for device in ("cpu", "cuda")
        for backend, implementation in implementations(op).items()
        if implementation.devices is None or device in implementation.devices
        if interpreter or (backend, device) != ("triton", "cpu")
    ]


def grid(op, cases, *, too_slow_for_a_cpu=lambda case: False):
    """Parameters `(case, backend, device)`. A case's backends are adjacent, so they can share its result."""
    return [
        pytest.param(case, *target.values, marks=target.marks, id=f"{target.id}-{'-'.join(map(str, case))}")
        for case in cases
        for target in targets(op)
        if target.values[1] != "cpu" or not too_slow_for_a_cpu(case)
    ]


@contextmanager
def only(backend):
    """Calls run on `backend` alone. If it declines, the test skips; `torch`, the last resort, may not."""
    try:
        with registry.use(prefer=[backend], strict=True):
            yield
    except NoBackendError as error:
        if backend == "torch" or state.catalog.backend(backend).failure or state.editor.tables.failures:
            raise
        pytest.skip(next(line.strip() for line in str(error).splitlines() if f" {backend}: " in line))


def case_arguments(op, case=None, device="cpu", dtype=torch.float32):
    """The arguments of one of the operator's parity cases, by default its first."""
    spec = state.catalog.spec(op)
    make = next(each.make for each in spec.cases if case in (None, each.name))
    return spec.bind(**make(Inputs(device, dtype)))


def python(*arguments, timeout=600, **environment):
    """Run a new interpreter."""
    environment = os.environ | {name: str(value) for name, value in environment.items()}
    return subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, env=environment, timeout=timeout
    )


def need_values_under_jvp():
    """Skips on a torch in which the reference cannot read its indices under `torch.func`."""
    try:
        torch.func.jvp(lambda x: x * len((torch.arange(2) + 1).tolist()), (torch.ones(1),), (torch.ones(1),))
    except RuntimeError:
        pytest.skip(f"torch {torch.__version__} has no `tolist` under torch.func")
