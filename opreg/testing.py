"""The parity matrix as a test for a kernel author's own pytest suite."""

from collections.abc import Callable, Collection

import pytest
import torch

from opreg.core.errors import NoBackendError
from opreg.parity.matrix import Cell, cells


def parity_test(
    *backends: str,
    ops: Collection[str] = (),
    devices: Collection[torch.device | str] = (),
    marks: Callable[[Cell], Collection[pytest.MarkDecorator]] = lambda cell: (),
    may_decline: Callable[[Cell], bool] | None = None,
) -> Callable[[Cell], None]:
    """Return a test with one case for each cell of these backends' matrix.

    In a test module, write `test_parity = parity_test("mine")`. By default it covers all backends, all
    operators and this machine's devices. `marks` gives a cell its pytest marks.

    A cell that is declined skips, but if a backend declines all of them, the first fails: nothing was checked.
    With `may_decline`, you say instead which cells may skip, and any other decline fails.
    """
    matrix = list(cells(ops, backends, [torch.device(device) for device in devices]))
    if not matrix:
        raise NoBackendError("there is nothing to check: these backends implement none of these operators")

    def proves_nothing(cell: Cell) -> bool:
        related = [each for each in matrix if not backends or each.backend == cell.backend]
        return cell is related[0] and all(each.is_declined() for each in related)

    @pytest.mark.parametrize("cell", [pytest.param(cell, id=str(cell), marks=marks(cell)) for cell in matrix])
    def test(cell: Cell) -> None:
        outcome = cell.run()
        if outcome.status == "failed":
            pytest.fail(outcome.reason, pytrace=False)
        if outcome.status == "declined":
            if may_decline and not may_decline(cell):
                pytest.fail(f"an unexpected decline: {outcome.reason}", pytrace=False)
            if not may_decline and proves_nothing(cell):
                pytest.fail(f"nothing was checked, since every cell is declined: {outcome.reason}", pytrace=False)
            pytest.skip(outcome.reason)

    return test
