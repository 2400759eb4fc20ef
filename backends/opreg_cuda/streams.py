"""Which stream and CUDA graph a call goes to, for memory that is to outlast the call."""

import ctypes
import sys
from functools import cache
from typing import Any

import torch
from torch import Tensor


def current(tensor: Tensor) -> tuple[int, int]:
    """The current stream on the tensor's device, and the number of the capture that it is in, or 0."""
    if not tensor.is_cuda:  # in the emulator
        return 0, 0
    stream = torch._C._cuda_getCurrentRawStream(tensor.get_device())
    if not stream:  # the default stream cannot be captured
        return 0, 0
    status, number = ctypes.c_int(), ctypes.c_uint64()
    _driver().cuStreamGetCaptureInfo_v2(
        ctypes.c_void_p(stream), ctypes.byref(status), ctypes.byref(number), *[None] * 3
    )
    return stream, number.value + 1 if status.value else 0


def is_inductors(stream: int) -> bool:
    """Whether torch.compile warms up and records its CUDA graphs on it. It refuses memory that outlasts those."""
    trees = sys.modules.get("torch._inductor.cudagraph_trees")
    containers = getattr(trees.local, "tree_manager_containers", {}).values() if trees else ()
    return any(each.tree_manager and each.tree_manager.stream.cuda_stream == stream for each in containers)


@cache
def _driver() -> Any:
    return ctypes.CDLL("libcuda.so.1")
