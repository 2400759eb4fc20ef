"""Which toolkits may serve which GPUs and drivers. nvcc is a script here."""

from types import SimpleNamespace

import pytest
import torch

from opreg.core import machine
from opreg_cuda import nvcc


def install(folder, release):
    """An nvcc that knows sm_80 and sm_90."""
    (script := folder / "bin" / "nvcc").parent.mkdir(parents=True)
    version = f"Cuda compilation tools, release {release}, V{release}.1"
    script.write_text(f'#!/bin/sh\n[ "$1" = --version ] && echo "{version}" || printf "sm_80\\nsm_90\\n"\n')
    script.chmod(0o755)
    return str(script)


@pytest.fixture(autouse=True)
def _bare_machine(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setenv("OPREG_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(nvcc, "find_spec", lambda _: SimpleNamespace(submodule_search_locations=[tmp_path / "nvidia"]))


@pytest.fixture
def decline(tmp_path, monkeypatch):
    """Why a machine whose own toolkit is of some release, or absent, cannot serve."""

    def ask(release, gpu="h100", driver=(12, 8)):
        if release:
            install(tmp_path, release)
        monkeypatch.setattr(nvcc, "driver_version", lambda: driver)
        with machine.imagining(machine.KNOWN_GPUS[gpu]):
            return nvcc.unavailable(torch.device("cuda"))

    return ask


def test_without_nvcc_the_reason_has_the_command_that_helps(decline, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    assert 'run `pip install "opreg[cuda]"`' in decline(None, driver=(13, 0))
    assert "nvcc not found: install the CUDA toolkit" in decline(None, driver=(12, 8))  # whose wheels have no nvcc


@pytest.mark.parametrize(("own", "takes_wheel"), [(None, True), ("11.8", True), ("unknown", True), ("12.8", False)])
def test_the_wheels_nvcc_serves_unless_the_machines_own_is_fit(decline, tmp_path, own, takes_wheel):
    wheels = install(tmp_path / "nvidia" / "cu13", "13.0")
    assert decline(own, driver=(13, 0)) is None
    assert (nvcc.toolchain("90a").command[0] == wheels) == takes_wheel


def test_without_a_host_compiler_only_modules_that_the_driver_runs_are_sought(decline, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert "apt install g++" in decline("12.8")
    assert nvcc.toolchain("90a").targets == ("sm_90a_cuda12",)
    monkeypatch.setattr(nvcc, "driver_version", lambda: (13, 2))
    assert nvcc.toolchain("80").targets == ("sm_80_cuda13", "sm_80_cuda12")


@pytest.mark.parametrize(
    ("release", "driver"), [("12.5", (12, 8)), ("12.9", (12, 2)), ("12.8", (13, 0)), ("13.0", None)]
)
def test_a_toolkit_serves_on_a_driver_of_its_major_version_or_a_later_one(decline, release, driver):
    assert decline(release, driver=driver) is None


@pytest.mark.parametrize(
    ("release", "gpu", "reason"),
    [
        ("13.0", "h100", "nvcc 13.0 is newer than the driver, which runs CUDA 12.8"),
        ("11.8", "a100", "nvcc 11.8 is too old"),
        ("12.6", "b200", "nvcc 12.6 cannot compile for sm_100"),
        ("unknown", "h100", "names no release"),
    ],
)
def test_an_unfit_toolkit_is_declined_by_name(decline, release, gpu, reason):
    assert reason in decline(release, gpu)


def test_a_relative_cuda_home_outlasts_a_change_of_folder(decline, tmp_path, monkeypatch):
    decline("12.8")
    monkeypatch.setenv("CUDA_HOME", tmp_path.name)
    monkeypatch.chdir(tmp_path.parent)
    first = nvcc.find()
    monkeypatch.chdir(tmp_path)
    assert first == nvcc.find() == str(tmp_path / "bin" / "nvcc")


@pytest.mark.gpu
def test_the_driver_is_as_new_as_the_cuda_that_torch_runs_on_it():
    major, minor = nvcc.driver_version()
    assert int(torch.version.cuda.partition(".")[0]) <= major < 30
    assert minor < 10
