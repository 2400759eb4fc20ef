"""What a device offers, and launching a kernel on it. Triton is imported by the first `prepare`."""

import os
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch

from opreg import Call, kit
from opreg.kit import FLOAT8

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


@dataclass(frozen=True)
class Target:
    device: torch.device
    sm: int  # NVIDIA's compute capability, such as 90; 0 on AMD and in the interpreter
    processors: int
    shared_bytes: int

    def launch(self, kernel: str, programs: int, **arguments: Any) -> None:
        if programs > 0:
            function = getattr(import_module("opreg_triton.kernels"), kernel)
            overlap = {"launch_pdl": True} if self.sm >= 90 else {}
            with torch.cuda.device(self.device if self.device.type == "cuda" else -1):
                function[(programs,)](**arguments, SM=self.sm, **overlap)


def target_of(device: torch.device) -> Target:
    if device.type != "cuda":
        return Target(device, 0, 4, 2**20)
    gpu = kit.gpu_of(device)
    return Target(device, 0 if INTERPRETED else gpu.sm, gpu.processors, gpu.shared_bytes)


def unavailable(device: torch.device) -> str | None:
    if not find_spec("triton"):
        return "Triton is not installed: on Linux, run `pip install triton`"
    if absent := kit.missing_device(device):
        return absent
    return "needs an NVIDIA GPU of sm_80 or later" if 0 < target_of(device).sm < 80 else None


def declines(call: Call) -> str | None:
    dtypes = {tensor.dtype for tensor in call.tensors.values()}
    if INTERPRETED and dtypes & {torch.bfloat16, *FLOAT8}:
        return "Triton's interpreter computes bfloat16 and float8 wrongly"
    if torch.float8_e4m3fn in dtypes and 0 < target_of(call.device).sm < 89:
        return "Triton has no float8_e4m3fn before sm_89"
    return None


def prepare(call: Call) -> Target:
    """Raises, so that another backend serves, if Triton cannot start: for one, without a C compiler."""
    import_module("opreg_triton.kernels")
    if not INTERPRETED:
        import_module("triton").runtime.driver.active.get_current_target()
    return target_of(call.device)


def power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
