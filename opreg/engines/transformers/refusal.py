"""Refusing by name what opreg's attention cannot express, in a traced graph too."""

from typing import Any, cast

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from opreg.core.errors import InvalidInputError
from opreg.core.validation import is_plain
from opreg.runtime.torch_ops.transforms import is_recording


class Refusal(InvalidInputError):
    """Its one argument completes "opreg's attention has no ..."."""

    def __str__(self) -> str:
        return f"opreg's attention has no {self.args[0]}; use attn_implementation='eager' for that"


def is_readable(tensor: Tensor) -> bool:
    """Whether the host may read its values and act on them. In a trace or a CUDA graph, it may not."""
    if torch.compiler.is_dynamo_compiling() or not is_plain(tensor) or tensor.is_meta or is_recording():
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def checked(key_range: Tensor, faults: dict[str, Tensor]) -> Tensor:
    """`key_range`, or a `Refusal` with the cause of a fault that holds a true value. A graph checks in each run."""
    flags = torch.stack([fault.any() for fault in faults.values()])
    return cast(Tensor, _checked_key_range(key_range, flags, "\n".join(faults)))


# It returns the ranges so that no compiler can drop the check, or attend before it.
@torch.library.custom_op("opreg::checked_key_range", mutates_args=())
def _checked_key_range(key_range: Tensor, faults: Tensor, causes: str) -> Tensor:
    if not is_readable(faults):
        torch._assert_async(~faults.any(), str(Refusal("such mask")))
    elif True in (flags := faults.tolist()):
        raise Refusal(causes.splitlines()[flags.index(True)])
    return key_range.clone()


_checked_key_range.register_fake(lambda key_range, faults, causes: torch.empty_like(key_range))


def guarded(value: Any, faults: dict[str, Tensor]) -> Any:
    """`value`, or an `InvalidInputError` with the message of a fault that holds a true value.

    In a graph, the tensors in `value` depend on the check, so that no compiler can drop it.
    """
    if not faults:
        return value
    flags = torch.stack([fault.any() for fault in faults.values()])
    one = torch.ops.opreg.one_unless(flags, "\n".join(faults))
    return value if is_readable(flags) else tree_map_only(Tensor, lambda x: x * one.to(x.device), value)


@torch.library.custom_op("opreg::one_unless", mutates_args=())
def _one_unless(faults: Tensor, messages: str) -> Tensor:
    if not is_readable(faults):
        torch._assert_async(~faults.any(), " Or: ".join(messages.splitlines()))
    elif True in (flags := faults.tolist()):
        raise InvalidInputError(messages.splitlines()[flags.index(True)])
    return faults.new_ones(())


_one_unless.register_fake(lambda faults, messages: faults.new_empty(()))
