"""Calls under torch's tracers and transforms, none of which can see what a native kernel does."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import DispatchKey, Tensor
from torch._C._functorch import TransformType, get_interpreter_stack
from torch.autograd import forward_ad

from opreg.core import validation
from opreg.core.call import named_tensors
from opreg.core.errors import InvalidInputError
from opreg.core.spec import Arguments, OpSpec, caches_of
from opreg.runtime import metadata
from opreg.runtime.staging import through_temporaries


def _keys(*names: str) -> list[Any]:
    return [torch._C._parse_dispatch_key(name) for name in names]


# Dispatch modes, such as make_fx's and FakeTensorMode; those of torch.export; jit.trace; and torch.func.
_WATCHERS = _keys("Python", "PreDispatch", "Tracer", "FuncTorchDynamicLayerFrontMode")
_WRAPPERS = _keys("FuncTorchGradWrapper", "FuncTorchBatched", "Batched")


def must_see(tensors: Iterable[Tensor]) -> bool:
    """Whether a call has to go through torch's dispatcher. All that this reads is in the call's kind."""
    return any(map(metadata.active_keys().has, _WATCHERS)) or any(map(_is_watched, tensors))


def _is_watched(tensor: Tensor) -> bool:
    if not validation.is_plain(tensor) or (tensor.requires_grad and torch.is_grad_enabled()):
        return True
    return is_functional(tensor) or any(map(torch._C._dispatch_keys(tensor).has, _WRAPPERS))


def is_functional(tensor: Tensor) -> bool:
    """Whether it is one of `torch.func.functionalize`'s. XLA wraps all its tensors so, and nobody is tracing."""
    keys = torch._C._dispatch_keys(tensor)
    return keys.has(DispatchKey.Functionalize) and not keys.has(DispatchKey.Python) and tensor.device.type != "xla"


def may_have_tangents() -> bool:
    return forward_ad._current_level >= 0


def has_tangent(arguments: Arguments) -> bool:
    return any(forward_ad.unpack_dual(tensor).tangent is not None for _, tensor in named_tensors(arguments))


def is_differentiated(arguments: Arguments) -> bool:
    """Whether derivatives are wanted in a way that a registered backward pass does not serve."""
    if torch.compiler.is_dynamo_compiling():
        return may_have_tangents()
    kinds = {interpreter.key() for interpreter in get_interpreter_stack() or ()}
    return bool(kinds & {TransformType.Grad, TransformType.Jvp}) or (may_have_tangents() and has_tangent(arguments))


def by_reference(spec: OpSpec, arguments: Arguments) -> Any:
    """The reference is plain torch, so torch can differentiate and trace it in every way."""
    try:
        return through_temporaries(spec, arguments, caches_of(spec), lambda given: spec.reference(**given))
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        raise InvalidInputError(f"{spec.name} cannot run under this transform of torch's: {error}") from error
