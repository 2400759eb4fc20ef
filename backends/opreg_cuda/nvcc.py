"""Finding nvcc, and building the sources in `csrc` with it."""

import ctypes
import os
import re
from collections.abc import Callable, Mapping
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import TypeVar

import torch

import opreg_native
from opreg import kit

SOURCES = Path(__file__).parent / "csrc"
FLAGS = ("-std=c++17", "-O3", "-shared", "-lineinfo", "-Xcompiler=-fPIC,-fvisibility=hidden")
SETTINGS = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "NVCC_CCBIN")  # variables that change what nvcc makes
OLDEST_MAJOR = 12  # only attention needs 12.5
NEWEST_MAJOR = 13  # that is assumed of a driver which is not here

_Kernel = TypeVar("_Kernel", bound=Callable[..., None])


def installed() -> list[str]:
    """The machine's nvcc, and then that of NVIDIA's wheels. Those for CUDA 12 have none."""
    home = os.environ.get("CUDA_HOME")
    names = [f"{home}/bin/nvcc"] if home else ["nvcc", "/usr/local/cuda/bin/nvcc"]
    return list(filter(None, map(kit.find_program, [*names, *_in_wheels()])))


def find() -> str | None:
    return next(iter(installed()), None)


def unavailable(device: torch.device) -> str | None:
    if absent := kit.missing_device(device):
        return absent
    if (gpu := kit.gpu_of(device)).sm < 80:
        return f"needs an NVIDIA GPU of sm_80 or later, and {device} is a {gpu.name}"
    return kit.nothing_built(toolchain_for(device))


def toolchain_for(device: torch.device) -> kit.Toolchain | kit.NoCompiler:
    return toolchain(architecture(device))


def toolchain(architecture: str) -> kit.Toolchain | kit.NoCompiler:
    """The first nvcc that can build for this architecture and driver.

    A module holds its toolkit's runtime, which starts on any driver of the same major version or a later one. On an
    older driver it would build and load, and then fail in every call.
    """
    faults = []
    for program in installed():
        try:
            if not (fault := _fault(program, architecture)):
                return _toolchain(program, architecture)
        except RuntimeError as error:
            fault = f"nvcc does not work: {error}"
        faults.append(fault)
    majors = range((driver_version() or [NEWEST_MAJOR])[0], OLDEST_MAJOR - 1, -1)
    return kit.NoCompiler(faults[-1] if faults else _not_found(), tuple(_target(architecture, each) for each in majors))


def version(program: str | None = None) -> str:
    """Such as "13.0"."""
    program = program or str(find())
    if release := re.search(r"release (\d+\.\d+)", kit.output_of(program, "--version")):
        return release[1]
    raise RuntimeError(f"`{program} --version` names no release")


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
    tools = toolchain(architecture)
    return kit.load_kernel(signature, SOURCES / source, tools, defines, [SOURCES, opreg_native.HEADERS])


def _in_wheels() -> list[str]:
    wheels = find_spec("nvidia")
    folders = wheels.submodule_search_locations or () if wheels else ()
    return [str(path) for folder in folders for path in sorted(Path(folder).glob("cu*/bin/nvcc"), reverse=True)]


def _not_found() -> str:
    home = os.environ.get("CUDA_HOME")
    return f"nvcc not found: {_advice()}" + (f" (it is {home[:200]!r} now)" if home else "")


def _advice() -> str:
    toolkit = "install the CUDA toolkit, 12.5 or later, and set CUDA_HOME to its folder"
    is_on_12 = str(torch.version.cuda).startswith("12.") or (driver_version() or [NEWEST_MAJOR])[0] < 13
    return toolkit if is_on_12 else f'run `pip install "opreg[cuda]"`, or {toolkit}'


def _fault(program: str, architecture: str) -> str | None:
    release, driver, code = version(program), driver_version(), f"sm_{architecture.rstrip('a')}"
    if driver and _major(program) > driver[0]:
        return (
            f"nvcc {release} is newer than the driver, which runs CUDA {driver[0]}.{driver[1]}: "
            f"update the driver, or set CUDA_HOME to a CUDA {driver[0]} toolkit"
        )
    if _major(program) < OLDEST_MAJOR:
        return f"nvcc {release} is too old: {_advice()}"
    if code not in kit.output_of(program, "--list-gpu-code").split():
        return f"nvcc {release} cannot compile for {code}: set CUDA_HOME to a newer toolkit"
    if not (kit.find_program("g++") or any(map(os.environ.get, SETTINGS))):  # which may name another
        return "nvcc needs a host compiler: run `apt install g++`"
    return None


def _toolchain(program: str, architecture: str) -> kit.Toolchain:
    libraries = Path(program).parents[1] / "lib"  # where the wheels have them; nvcc looks only in lib64
    command = program, *FLAGS, f"-L{libraries}", f"-gencode=arch=compute_{architecture},code=sm_{architecture}"
    identity = [kit.output_of(program, "--version"), *(os.environ.get(name, "") for name in SETTINGS)]
    return kit.Toolchain(command, "\n".join(identity), _target(architecture, _major(program)))


def _major(program: str) -> int:
    return int(version(program).partition(".")[0])


def _target(architecture: str, major: int) -> str:
    return f"sm_{architecture}_cuda{major}"
