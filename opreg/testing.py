"""The parity matrix as a test for a kernel author's own pytest suite."""

from collections.abc import Callable, Collection

import pytest
import torch

from opreg.parity.matrix import Cell, cells


def parity_test(
    *backends: str,
    ops: Collection[str] = (),
    devices: Collection[torch.device | str] = (),
    marks: Callable[[Cell], Collection[pytest.MarkDecorator]] = lambda cell: (),
) -> Callable[[Cell], None]:
    """Return a test with one case for each cell of these backends' matrix. A cell that is declined skips.

    In a test module, write `test_parity = parity_test("mine")`. By default it covers all backends, all
    operators and this machine's devices. `marks` gives a cell its pytest marks.
    """
    matrix = [
        pytest.param(cell, id=str(cell), marks=marks(cell))
        for cell in cells(ops, backends, [torch.device(device) for device in devices])
    ]

    @pytest.mark.parametrize("cell", matrix)
    def test(cell: Cell) -> None:
        outcome = cell.run()
        if outcome.status == "declined":
            pytest.skip(outcome.reason)
        if outcome.status == "failed":
            pytest.fail(outcome.reason, pytrace=False)

    return test
