"""Which toolkits may serve which GPUs and drivers. nvcc is a script here."""

import pytest
import torch

from opreg.core import machine
from opreg_cuda import nvcc


@pytest.fixture
def decline(tmp_path, monkeypatch):
    """Why an nvcc of some release, which knows sm_80 and sm_90, cannot serve."""

    def ask(release, gpu="h100", driver=(12, 8)):
        (script := tmp_path / "bin" / "nvcc").parent.mkdir()
        version = f"Cuda compilation tools, release {release}, V{release}.1"
        script.write_text(f'#!/bin/sh\n[ "$1" = --version ] && echo "{version}" || printf "sm_80\\nsm_90\\n"\n')
        script.chmod(0o755)
        monkeypatch.setenv("CUDA_HOME", str(tmp_path))
        monkeypatch.setattr(nvcc, "driver_version", lambda: driver)
        with machine.imagining(machine.KNOWN_GPUS[gpu]):
            return nvcc.unavailable(torch.device("cuda"))

    return ask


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
        ("12.6", "b200", "nvcc 12.6 cannot compile for the NVIDIA B200 (sm_100)"),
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
