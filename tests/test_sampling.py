"""What `make test` runs."""

import re
from types import SimpleNamespace

import pytest

import sampling
from opreg.runtime.dispatch.state import state
from support import ROOT, implementations, python


def item(name, *markers):
    marks = {marker: SimpleNamespace(name=marker) for marker in markers}
    return SimpleNamespace(nodeid=f"tests/{name}", get_closest_marker=marks.get, iter_markers=marks.values)


def test_each_operator_and_backend_keeps_its_first_case_and_others_at_even_steps(monkeypatch):
    monkeypatch.setattr(sampling, "SAMPLES", {"a.py::test_slow": 0, "a.py": 2})
    items = [item(f"a.py::test[{row}-{case}]") for row in ("rope-cpp", "rope-torch", "mrope-cpp") for case in range(4)]
    slow = item("a.py::test_slow")
    whole = [item("a.py::test[rope-cpp-4]", "gpu"), *(item(f"new.py::test[{case}]") for case in range(4))]
    assert list(sampling.left_out([*items, slow, *whole])) == [*items[1::2], slow]


@pytest.mark.sweep
def test_the_sample_has_every_operator_on_every_backend_and_no_pattern_is_stale():
    def collected(markers):
        run = python("-m", "pytest", "--collect-only", "-q", "-m", markers, ROOT / "tests")
        assert run.returncode == 0, run.stdout
        return [line.partition("tests/")[2] for line in run.stdout.splitlines() if "::" in line]

    quick, rest = collected("not sweep"), collected("sweep")
    cells = {tuple(name.split("[")[1].split("-")[:2]) for name in quick if "test_backend_agrees" in name}
    assert cells == {(op, backend) for op in state.catalog.specs() for backend in implementations(op)}
    assert len({name.partition("::")[0] for name in quick if name.startswith("scenarios/")}) == 5
    assert not [pattern for pattern in sampling.SAMPLES if not any(re.match(pattern, name) for name in quick + rest)]
