"""Finding nvcc, and building the sources in `csrc` with it."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path

import torch

import opreg_native
from opreg import kit
from opreg.kit import build, kernel

SOURCES = Path(__file__).parent / "csrc"
FLAGS = ("-std=c++17", "-O3", "-shared", "-lineinfo", "-Xcompiler=-fPIC,-fvisibility=hidden")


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
    return build.output_of(str(find()), "--version").partition("release ")[2].partition(",")[0]


def architecture(device: torch.device) -> str:
    """Such as "80". Hopper's is "90a", which has its own instructions too."""
    sm = kit.gpu_of(device).sm
    return f"{sm}{'a' if sm == 90 else ''}"


def load(source: str, architecture: str, defines: Mapping[str, object], rechecks: bool) -> kernel.Kernel:
    command = str(find()), *FLAGS, f"-gencode=arch=compute_{architecture},code=sm_{architecture}"
    toolchain = build.Toolchain(command, build.output_of(command[0], "--version"))
    return kernel.load(
        toolchain, SOURCES / source, {"sm": int(architecture.rstrip("a")), **defines}, rechecks, [opreg_native.HEADERS]
    )
