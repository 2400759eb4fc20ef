"""Markers and fixtures for the whole suite, and its isolation from the user's own opreg settings."""

import os
import sys
import tempfile
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch

import sampling
from opreg import InvalidInputError, check_writes, cli, kit, registry
from opreg.runtime import operator
from opreg.runtime.dispatch.state import state
from opreg.runtime.tensors import metadata
from support import DEVICES, SMOLLM2

# marker: (what a test that carries it needs, whether this process has that)
NEEDS = {
    "gpu": ("needs a GPU", torch.cuda.device_count() > 0),
    "interpreter": ("needs TRITON_INTERPRET=1", os.environ.get("TRITON_INTERPRET") == "1"),
    "xla": ("needs torch_xla: run `make test-xla`", find_spec("torch_xla") is not None),
}


def pytest_configure(config):
    for marker, (need, _) in NEEDS.items():
        config.addinivalue_line("markers", f"{marker}: {need}")
    config.addinivalue_line("markers", "sweep: slow, so `make test` leaves it to `make test-all`")

    # The build cache stays shared: a native backend takes many seconds to compile.
    for name in [name for name in os.environ if name.upper().startswith("OPREG_")]:
        if name != "OPREG_CACHE_DIR":
            del os.environ[name]
    empty = tempfile.TemporaryDirectory(prefix="opreg-config-")
    config.add_cleanup(empty.cleanup)
    os.environ["XDG_CONFIG_HOME"] = empty.name

    if NEEDS["xla"][1]:
        import_module("torch_xla")  # which gives torch the device

    workers = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
    torch.set_num_threads(max(1, torch.get_num_threads() // workers))


@pytest.hookimpl(tryfirst=True)  # before `-k` and `-m` choose
def pytest_collection_modifyitems(items):
    for item in sampling.left_out(items):
        item.add_marker(pytest.mark.sweep)
    for item in items:
        for marker, (need, is_met) in NEEDS.items():
            if not is_met and item.get_closest_marker(marker):
                item.add_marker(pytest.mark.skip(reason=need))


def pytest_sessionfinish(session, exitstatus):
    """A run whose tests all skipped, such as `-m gpu` without a GPU, has checked nothing."""
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if (
        exitstatus == pytest.ExitCode.OK
        and reporter
        and reporter.stats.get("skipped")
        and not reporter.stats.get("passed")
    ):
        session.exitstatus = pytest.ExitCode.NO_TESTS_COLLECTED


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _without_earlier_marks():
    """A test that loses a write on purpose must not make the next one raise."""
    yield
    with suppress(InvalidInputError):
        check_writes()


@pytest.fixture(params=DEVICES)
def device(request):
    """The CPU, then the GPU."""
    return torch.device(request.param)


@pytest.fixture
def scratch_registry(monkeypatch, tmp_path):
    """The global registry, for a test that registers, declares or configures. All of it is undone after.

    The registry reads its settings anew at the test's first call, and has a config folder of its own.
    """
    state.editor.discover()
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setattr(registry, "_operators", dict(registry._operators))
    tables = [*vars(state.editor.tables).values(), state.served, operator._libraries]
    saved = [dict(table) for table in tables]
    state.served.clear()
    state._settings = None
    state.forget()
    yield registry
    for table, contents in zip(tables, saved, strict=True):
        table.clear()
        table.update(contents)
    state._settings = None
    state.forget()


@pytest.fixture
def plugins_first(scratch_registry, monkeypatch):
    """Without `cpp`, a backend that the test adds is the first that takes CPU tensors."""
    monkeypatch.setenv("OPREG_DISABLE", "cpp")


@pytest.fixture(params=["native", "python"])
def either_call_path(request, monkeypatch):
    """A call's metadata is read in C++, and then in Python."""
    assert kit.use_native_call_path()  # now, or the first build would install it midway
    if request.param == "python":
        monkeypatch.setattr(metadata, "read", metadata.read_in_python)


@pytest.fixture(scope="session")
def smollm2():
    """The folder of a real, small model, downloaded on first use."""
    hub = pytest.importorskip("huggingface_hub")
    try:
        return hub.snapshot_download(SMOLLM2, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    except OSError as error:
        pytest.skip(f"cannot download {SMOLLM2}: {type(error).__name__}")


@pytest.fixture
def opreg_command(scratch_registry, monkeypatch, capsys):
    """Runs the `opreg` command in this process. Returns its status, and what it printed as `out` and `err`."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["opreg", *map(str, arguments)])
        with pytest.raises(SystemExit) as end:
            cli.main()
        return SimpleNamespace(status=end.value.code, **dict(zip(("out", "err"), capsys.readouterr(), strict=True)))

    return run
