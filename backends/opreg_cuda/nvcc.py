"""Finding nvcc, and building the sources in `csrc` with it."""

import ctypes
import os
import re
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import TypeVar

import torch

import opreg_native
from opreg import kit

SOURCES = Path(__file__).parent / "csrc"
FLAGS = ("-std=c++17", "-O3", "-shared", "-lineinfo", "-Xcompiler=-fPIC,-fvisibility=hidden")
SETTINGS = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "NVCC_CCBIN")  # variables that change what nvcc makes
ADVICE = "install the CUDA toolkit, 12.5 or later, and set CUDA_HOME to its folder"
OLDEST_MAJOR = 12  # only attention needs 12.5

_Kernel = TypeVar("_Kernel", bound=Callable[..., None])


def find() -> str | None:
    if home := os.environ.get("CUDA_HOME"):
        return kit.find_program(f"{home}/bin/nvcc")
    return kit.find_program("nvcc") or kit.find_program("/usr/local/cuda/bin/nvcc")


def unavailable(device: torch.device) -> str | None:
    if not find():
        home = os.environ.get("CUDA_HOME")
        return f"nvcc not found: {ADVICE}" + (f" (it is {home[:200]!r} now)" if home else "")
    if absent := kit.missing_device(device):
        return absent
    if (gpu := kit.gpu_of(device)).sm < 80:
        return f"needs an NVIDIA GPU of sm_80 or later, and {device} is a {gpu.name}"
    try:
        return _declines_toolkit(gpu)
    except RuntimeError as error:
        return f"nvcc does not work: {error}"


def _declines_toolkit(gpu: kit.Gpu) -> str | None:
    """A module holds its toolkit's runtime, which starts on any driver of the same major version or a later one.

    On an older driver it would build and load, and then fail in every call.
    """
    release, driver = version(), driver_version()
    major = int(release.partition(".")[0])
    if driver and major > driver[0]:
        return (
            f"nvcc {release} is newer than the driver, which runs CUDA {driver[0]}.{driver[1]}: "
            f"update the driver, or set CUDA_HOME to a CUDA {driver[0]} toolkit"
        )
    if major < OLDEST_MAJOR:
        return f"nvcc {release} is too old: {ADVICE}"
    if f"sm_{gpu.sm}" not in kit.output_of(str(find()), "--list-gpu-code").split():
        return f"nvcc {release} cannot compile for the {gpu.name} (sm_{gpu.sm}): set CUDA_HOME to a newer toolkit"
    return None


def version() -> str:
    """Such as "13.0"."""
    if release := re.search(r"release (\d+\.\d+)", kit.output_of(str(find()), "--version")):
        return release[1]
    raise RuntimeError(f"`{find()} --version` names no release")


@cache
def driver_version() -> tuple[int, int] | None:
    """The newest CUDA version that the driver runs, or None without a driver. Asking makes no context."""
    number = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(number))
    except OSError:
        return None
    return divmod(number.value // 10, 100) if number.value else None


def architecture(device: torch.device) -> str:
    """Such as "80". Hopper's is "90a", which has its own instructions too."""
    sm = kit.gpu_of(device).sm
    return f"{sm}{'a' if sm == 90 else ''}"


def load(signature: Callable[..., _Kernel], source: str, architecture: str, defines: Mapping[str, object]) -> _Kernel:
    command = str(find()), *FLAGS, f"-gencode=arch=compute_{architecture},code=sm_{architecture}"
    toolchain = kit.Toolchain(command, _identity())
    return kit.load_kernel(signature, SOURCES / source, toolchain, defines, [SOURCES, opreg_native.HEADERS])


def _identity() -> str:
    settings = (os.environ.get(name, "") for name in SETTINGS)
    return "\n".join([kit.output_of(str(find()), "--version"), *settings])
