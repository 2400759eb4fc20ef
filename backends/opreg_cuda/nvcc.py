"""Finding nvcc, and building the sources in `csrc` with it."""

import os
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

import torch

import opreg_native
from opreg import kit

SOURCES = Path(__file__).parent / "csrc"
FLAGS = ("-std=c++17", "-O3", "-shared", "-lineinfo", "-Xcompiler=-fPIC,-fvisibility=hidden")

_Kernel = TypeVar("_Kernel", bound=Callable[..., None])


def find() -> str | None:
    if home := os.environ.get("CUDA_HOME"):
        return shutil.which(Path(home, "bin", "nvcc"))
    return shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")


def unavailable(device: torch.device) -> str | None:
    if not find():
        return "nvcc not found: install the CUDA toolkit, 12.5 or later, and set CUDA_HOME to its folder"
    if absent := kit.missing_device(device):
        return absent
    if (gpu := kit.gpu_of(device)).sm < 80:
        return f"needs an NVIDIA GPU of sm_80 or later, and {device} is a {gpu.name}"
    return None


def version() -> str:
    return kit.output_of(str(find()), "--version").partition("release ")[2].partition(",")[0]


def architecture(device: torch.device) -> str:
    """Such as "80". Hopper's is "90a", which has its own instructions too."""
    sm = kit.gpu_of(device).sm
    return f"{sm}{'a' if sm == 90 else ''}"


def load(signature: Callable[..., _Kernel], source: str, architecture: str, defines: Mapping[str, object]) -> _Kernel:
    command = str(find()), *FLAGS, f"-gencode=arch=compute_{architecture},code=sm_{architecture}"
    toolchain = kit.Toolchain(command, kit.output_of(command[0], "--version"))
    defines = {"sm": int(architecture.rstrip("a")), **defines}
    return kit.load_kernel(signature, SOURCES / source, toolchain, defines, [SOURCES, opreg_native.HEADERS])
