"""opreg resolves beside the packages that its users already have. `make test-install` runs this file.

It needs a package index, so pytest does not find it by its name. uv reads only the wheels' metadata.
"""

import re
import subprocess
import sys

import pytest

from support import ROOT

LINUX, MACOS = "x86_64-manylinux_2_35", "aarch64-apple-darwin"
TORCH_RELEASES = [
    "2.9.0",
    "2.9.1",
    "2.10.0",
    "2.11.0",
    "2.12.0",
    "2.12.1",
    "2.13.0",
    "2.14.0",
    "2.14.1",
    "2.15.0",
    "2.16.0",
]
OPREG = str(ROOT / "pyproject.toml")
USER_EXTRAS = ["--extra=cuda", "--extra=fla", "--extra=flashinfer", "--extra=plot", "--extra=transformers"]


def resolve(requirements, *arguments, platform=LINUX):
    """The version of each package that an installer would choose on that platform."""
    options = [f"--python-platform={platform}", "--only-binary=:all:", "--no-header", "--no-annotate", "--no-config"]
    run = subprocess.run(
        [sys.executable, "-m", "uv", "pip", "compile", "-", *arguments, *options],
        input="\n".join(requirements),
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert run.returncode == 0, run.stderr
    return dict(re.findall(r"^(\S+)==(\S+)$", run.stdout, re.MULTILINE))


def pins(versions):
    return [f"{name}=={version}" for name, version in versions.items()]


@pytest.fixture(autouse=True)
def _recent_macos(monkeypatch):
    monkeypatch.setenv("MACOSX_DEPLOYMENT_TARGET", "14.0")  # the oldest that torch has wheels for


@pytest.mark.parametrize("release", TORCH_RELEASES)
def test_opreg_replaces_nothing_that_a_torch_release_brought(release):
    installed = resolve([f"torch=={release}"])
    assert "triton" in installed
    assert resolve(pins(installed), OPREG).items() > installed.items()


@pytest.mark.parametrize("release", TORCH_RELEASES)
def test_the_extras_keep_a_torch_release_and_its_triton(release):
    installed = resolve([f"torch=={release}"])
    together = resolve([f"torch=={release}"], OPREG, *USER_EXTRAS)
    assert (together["torch"], together["triton"]) == (release, installed["triton"])
    assert "flashinfer-python" in together


@pytest.mark.parametrize("release", TORCH_RELEASES[3:])
def test_the_extra_cuda_brings_the_nvcc_of_the_cuda_that_torch_uses(release):
    versions = resolve([f"torch=={release}"], OPREG, "--extra=cuda")
    parts = (f"nvidia-{name}" for name in ("cuda-nvcc", "cuda-crt", "cuda-cccl", "nvvm", "cuda-runtime"))
    assert len({tuple(versions[name].split(".")[:2]) for name in parts}) == 1


@pytest.mark.parametrize("platform", [LINUX, "aarch64-manylinux_2_35", MACOS])
def test_the_development_environment_resolves(platform):
    versions = resolve([], OPREG, "--extra=dev", f"--constraints={ROOT / 'constraints.txt'}", platform=platform)
    assert ("triton" in versions) == (platform != MACOS)


def test_the_xla_environment_resolves():
    (requirements,) = re.findall(r"^XLA = (.*)$", (ROOT / "Makefile").read_text(), re.MULTILINE)
    versions = resolve(requirements.split(), OPREG)
    assert versions["torch"] == versions["torch-xla"]


def test_opreg_and_its_extras_replace_nothing_that_vllm_brought():
    installed = resolve(["vllm==0.35.0"])
    assert {"torch", "triton", "apache-tvm-ffi", "flashinfer-python", "transformers"} <= installed.keys()
    assert resolve(pins(installed), OPREG, *USER_EXTRAS, "--extra=vllm").items() >= installed.items()
