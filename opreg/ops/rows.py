"""What the operators on rows share: the norms and the gate. Every dimension but the last counts rows."""

import math

from opreg.core.call import Call
from opreg.core.spec import Arguments
from opreg.core.validation import need_dtype, need_shape


def count_rows(call: Call) -> int:
    return math.prod(call.x.shape[:-1])


def _has_many_strides(call: Call) -> bool:
    """Kernels take three strides between rows, so a tensor of more than four dimensions must be contiguous."""
    return call.x.ndim > 4 and not all(tensor.is_contiguous() for tensor in call.tensors.values() if tensor.ndim > 1)


FEATURES = {"many_strides": _has_many_strides}


def validate_rows(call: Call, width: int, *names: str) -> None:
    """Those of `names` that are given have the dtype and the rows of `x`, and `width` elements in each."""
    for name in names:
        if rows := call.arguments.get(name):
            need_dtype(name, rows, call.dtype)
            need_shape(name, rows, *call.x.shape[:-1], width)


def sharded_dims(arguments: Arguments) -> dict[str, int]:
    """Rows are independent, so a DTensor may be sharded by its heads or, without heads, by its tokens."""
    return dict.fromkeys(("x", "residual", "gate", "out"), -2) if arguments["x"].dim() > 1 else {}
