"""`opreg.testing.parity_test` passes only if it checked something."""

import pytest

import opreg_reference as reference
from opreg import NoBackendError, registry
from opreg.testing import parity_test

pytestmark = pytest.mark.usefixtures("scratch_registry")


def outcomes(declines, **options):
    registry.implement("merge_attention", backend="mine", declines=declines)(reference.merge_attention)
    test, found = parity_test("mine", devices=["cpu"], **options), set()
    for parameter in test.pytestmark[0].args[1]:
        try:
            test(*parameter.values)
            found.add("passed")
        except (pytest.skip.Exception, pytest.fail.Exception) as outcome:
            found.add(type(outcome).__name__.lower())
    return found


def test_some_declines_skip():
    assert outcomes(None) == {"passed", "skipped"}


def test_a_backend_that_declines_everything_fails():
    assert outcomes(lambda call: "never") == {"failed", "skipped"}


def test_a_decline_that_was_not_expected_fails():
    assert outcomes(None, may_decline=lambda cell: cell.case.name == "gaps between channels") == {
        "passed",
        "skipped",
        "failed",
    }


def test_an_empty_matrix_is_refused():
    with pytest.raises(NoBackendError, match="nothing to check"):
        parity_test("cpp", ops=["merge_attention"])
