"""What tests in several folders share: where to run, and on which backends."""

import os
import re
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
needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")

# What a backend is known to decline under `only`: a part of the test's id, and a part of the reason.
DECLINES = {
    "cuda": [("", "not float32"), ("test_new_sizes", "head sizes that are multiples")],
    "triton": [("", "interpreter computes")],
    "fla": [("", "not float32"), ("test_recurrent.py", "save_slots")],
    "flashinfer": [
        ("", "not float32"),
        ("test_a_float32_residual", "'float32_residual'"),
        ("test_a_scale_that_destroys", "has no option k_scale"),
        ("test_bad_input", "k_scale"),
        ("test_bad_input", "not float8_e4m3fn"),
        ("test_every_16_bit_value", "has no option k_scale"),
        ("test_formats.py", "has no option kv_format"),
        ("test_new_sizes", "'value_size'"),
        ("test_the_fused_norm", "a multiple of 8"),
    ],
    "sdpa": [
        ("", "not float32"),
        ("test_bad_input", "at least two queries"),
        ("test_new_sizes", "at least two queries"),
        ("test_the_mean_of_many", "at least two queries"),
        ("test_the_mean_of_many", "keys and values of one size"),
    ],
}


def marks_for(backend, device):
    if torch.device(device).type == "cuda":
        return [pytest.mark.gpu]
    return [pytest.mark.interpreter] if backend == "triton" else []


def implementations(op):
    """Each backend's first variant of the operator, in the built-in order, without the reference."""
    found = {name: state.catalog.variants(state.catalog.spec(op), name) for name in state.catalog.backends()}
    return {backend: variants[0] for backend, variants in found.items() if variants}


def targets(op, *, interpreter=False, option=None):
    """A pytest parameter `(backend, device)` for each pair that `op` is registered for, if given with that option."""
    return [
        pytest.param(backend, device, marks=marks_for(backend, device), id=f"{backend}-{device}")
        for device in ("cpu", "cuda")
        for backend, first in implementations(op).items()
        if option is None or option in first.parameters
        if any(each.runs_on(torch.device(device)) for each in state.catalog.variants(state.catalog.spec(op), backend))
        if interpreter or (backend, device) != ("triton", "cpu")
    ]


def grid(op, cases, *, option=None, too_slow_for_a_cpu=lambda case: False):
    """Parameters `(case, backend, device)`. A case's backends are adjacent, so they can share its result."""
    return [
        pytest.param(case, *target.values, marks=target.marks, id=f"{target.id}-{'-'.join(map(str, case))}")
        for case in cases
        for target in targets(op, option=option)
        if target.values[1] != "cpu" or not too_slow_for_a_cpu(case)
    ]


@contextmanager
def only(backend):
    """Calls run on `backend` alone. The test skips if it is not installed, or declines as `DECLINES` expects."""
    try:
        with registry.use(prefer=[backend], strict=True):
            yield
    except NoBackendError as error:
        reason = next(line.strip() for line in str(error).splitlines() if f" {backend}: " in line)
        unavailable, test = state.catalog.backend(backend).unavailable, os.environ["PYTEST_CURRENT_TEST"]
        device = torch.device(re.search(r" on (\S+) in ", str(error))[1])
        expected = [why for name, why in DECLINES.get(backend, ()) if name in test]
        if unavailable and (absence := unavailable(device)):
            expected.append(absence)
        if state.editor.tables.failures or not any(why in reason for why in expected):
            raise
        pytest.skip(reason)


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
