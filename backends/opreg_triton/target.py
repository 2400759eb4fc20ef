"""What a device and the installed Triton offer. Triton is imported only once a device could use it."""

import os
import sysconfig
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from subprocess import CalledProcessError

import torch

from opreg import Call, kit

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICES = ("cuda", "cpu") if INTERPRETED else ("cuda",)
OLDEST_TRITON = (3, 6)


@dataclass(frozen=True)
class Target:
    device: torch.device
    sm: int  # NVIDIA's compute capability, such as 90; 0 on AMD and in the interpreter
    processors: int
    shared_bytes: int


def of(device: torch.device) -> Target:
    if device.type != "cuda":
        return Target(device, 0, 4, 2**20)
    gpu = kit.gpu_of(device)
    return Target(device, 0 if INTERPRETED else gpu.sm, gpu.processors, gpu.shared_bytes)


def triton_version() -> str:
    """From the module, because torch's ROCm and nightly builds install it under other distribution names."""
    return str(import_module("triton").__version__)


def unavailable(device: torch.device) -> str | None:
    if not find_spec("triton"):
        return "Triton is not installed: on Linux, install a GPU build of torch, which brings it"
    if absent := kit.missing_device(device):
        return absent
    if 0 < of(device).sm < 80:
        return "needs an NVIDIA GPU of sm_80 or later"
    if device.type in DEVICES and tuple(map(int, triton_version().split(".")[:2])) < OLDEST_TRITON:
        return f"needs Triton 3.6 or later, which comes with torch 2.10 or later; this is Triton {triton_version()}"
    if device.type == "cuda" and not INTERPRETED and not _has_launcher():
        return kit.MissingTool("Triton needs a C compiler and Python's headers: run `apt install gcc python3-dev`")
    return None


@cache
def _has_launcher() -> bool:
    """Triton compiles its launcher from C, unless its cache has it."""
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if any(map(kit.find_program, compilers)) and Path(sysconfig.get_path("include"), "Python.h").exists():
        return True
    try:
        return bool(import_module("triton.runtime").driver.active.utils)
    except (RuntimeError, OSError, CalledProcessError):
        return False


def declines(call: Call, result: torch.dtype | None = None) -> str | None:
    dtypes = {tensor.dtype for tensor in call.tensors.values()} | {result}
    if INTERPRETED and dtypes & {torch.bfloat16, torch.float8_e5m2}:
        return "Triton's interpreter computes bfloat16 and float8_e5m2 wrongly"
    return None
