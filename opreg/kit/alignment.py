"""What kernels that read 16 bytes at a time ask of a tensor."""

import torch
from torch import Tensor

from opreg.core.call import Call

VECTOR_BYTES = 16


def declines_strides(call: Call, *names: str) -> str | None:
    """A reason to decline, if the rows of one of these arguments do not begin at multiples of 16 bytes."""
    for name in names:
        if tensor := call.arguments[name]:
            *outer, channel = tensor.strides
            if channel != 1 or any(stride * tensor.dtype.itemsize % VECTOR_BYTES for stride in outer):
                return f"reads 16 bytes at a time, which the strides {tensor.strides} of {name} do not allow"
    return None


def is_aligned(tensor: Tensor) -> bool:
    """Whether it starts at a multiple of 16 bytes."""
    return tensor.data_ptr() % VECTOR_BYTES == 0


def aligned(tensor: Tensor, multiple: int = VECTOR_BYTES) -> Tensor:
    """`tensor` or, in the rare case that its address is no such multiple, a copy. `declines` sees no address."""
    return tensor if tensor.data_ptr() % multiple == 0 else tensor.clone(memory_format=torch.contiguous_format)
