"""Calls under torch's tracers and transforms, none of which can see what a native kernel does."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import torch
from torch import DispatchKey, Tensor
from torch._C._functorch import TransformType, get_interpreter_stack
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.overrides import TorchFunctionMode

from opreg.core import validation
from opreg.core.call import named_tensors
from opreg.core.errors import InvalidInputError
from opreg.core.spec import Arguments, OpSpec, check_values
from opreg.runtime.tensors import metadata
from opreg.runtime.tensors.temporaries import through_temporaries, with_copies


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


def is_differentiated() -> bool:
    """Whether derivatives are wanted in a way that a registered backward pass does not serve."""
    if may_have_tangents() or torch.compiler.is_dynamo_compiling():
        return may_have_tangents()
    return any(interpreter.key() == TransformType.Grad for interpreter in get_interpreter_stack() or ())


def refuse_tangents(spec: OpSpec) -> None:
    """For the kernel of `torch.ops.opreg.NAME`, which only a recorded graph calls under forward AD."""
    if may_have_tangents():
        raise InvalidInputError(
            f"{spec.name}: forward-mode AD cannot see into a recorded call; apply it to the Python function instead"
        )


def is_recording() -> bool:
    """Whether a tracer other than torch.compile's is making a graph."""
    return get_proxy_mode() is not None or torch._C._is_tracing()


def has_symbolic_sizes(arguments: Arguments) -> bool:
    return any(isinstance(size, torch.SymInt) for _, tensor in named_tensors(arguments) for size in tensor.shape)


def check_readable_values(spec: OpSpec, arguments: Arguments) -> None:
    """Check the indices of a well-formed call on the CPU."""
    if arguments[spec.primary].is_cpu:
        with suppress(RuntimeError):  # under vmap, values cannot be read
            check_values(spec, arguments)


class _WithoutReadingValues(TorchFunctionMode):
    """A tracer would keep what `tolist` gives as constants, without a word."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.tolist:
            raise RuntimeError("its derivative depends on the values of its indices, which a graph cannot record")
        return function(*args, **(kwargs or {}))


def by_reference(spec: OpSpec, arguments: Arguments) -> Any:
    """The reference is plain torch, so torch can differentiate and trace it in every way."""
    if spec.writes:  # under a transform, there is no telling which inputs overlap them
        written = [*spec.writes, *spec.destinations(arguments)]
        arguments = with_copies(arguments, [name for name in arguments if name not in written])

    def run(given: Arguments) -> Any:
        if spec.gradient and spec.destinations(arguments):  # the results may overwrite what the backward pass needs
            given = with_copies(given, spec.gradient.of)
        if torch.compiler.is_dynamo_compiling() or not is_recording():
            return spec.reference(**given)
        with _WithoutReadingValues():
            return spec.reference(**given)

    try:
        return through_temporaries(spec, arguments, spec.caches, run)
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        raise InvalidInputError(f"{spec.name} cannot run under this transform of torch's: {error}") from error
