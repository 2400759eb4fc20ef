"""The parity matrix. Select cells by any part of their names: `pytest -k "paged_attention and triton"`."""

from contextlib import nullcontext

import pytest
import torch
from filelock import FileLock

import declines
from opreg.parity.matrix import cells
from support import marks_for

DEVICES = [torch.device("cpu"), *(torch.device("cuda", i) for i in range(max(1, torch.cuda.device_count())))]
CELLS = [
    pytest.param(cell, id=str(cell), marks=marks_for(cell.backend, cell.device))
    for cell in cells(devices=DEVICES)
    if cell.implementation.devices is None or cell.device.type in cell.implementation.devices
]


@pytest.mark.parametrize("cell", CELLS)
def test_backend_agrees_with_the_reference(cell, tmp_path_factory):
    is_huge = "32-bit" in cell.case.name  # 30 GB, so parallel workers take turns
    with FileLock(tmp_path_factory.getbasetemp().parent / "huge.lock") if is_huge else nullcontext():
        outcome = cell.run()
        if cell.case.large:
            torch.cuda.empty_cache()
    if outcome.status == "declined":
        assert declines.is_expected(cell), f"unexpected, by {declines.TABLE.name}: {outcome.reason}"
        pytest.skip(outcome.reason)
    assert outcome.status == "passed", outcome.reason


@pytest.mark.parametrize(
    "machine",
    [pytest.param(name, marks=[pytest.mark.interpreter] * (name == "interpreter")) for name in declines.MACHINES],
)
def test_each_backend_declines_just_the_cells_in_the_table(machine):
    """If a change is meant, run `make declines` and read the difference."""
    assert declines.found(machine) == declines.pinned()[machine]
