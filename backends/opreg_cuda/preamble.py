"""The build of the kernel behind rope.py and kv_cache.py."""

from collections.abc import Callable
from typing import TypeVar

from opreg import Call
from opreg_cuda import nvcc
from opreg_native.preamble import defines

SOURCE = "preamble/preamble.cu"

_Kernel = TypeVar("_Kernel", bound=Callable[..., None])


def load(signature: Callable[..., _Kernel], call: Call) -> _Kernel:
    return nvcc.load(signature, SOURCE, nvcc.architecture(call.device), defines(call))
