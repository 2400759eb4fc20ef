"""Eager autograd's short cut. Through `torch.ops`, recording a call takes longer than most kernels do."""

from typing import Any

import torch
from torch import Tensor

from opreg.core.call import as_tuple, named_tensors
from opreg.core.errors import NoBackendError
from opreg.core.spec import Arguments, OpSpec
from opreg.runtime.torch_ops import transforms
from opreg.runtime.torch_ops.library import LibraryOp


def takes(spec: OpSpec, arguments: Arguments) -> bool:
    """Whether nobody but autograd must see the call, and it writes nothing. All this reads is in the call's kind."""
    if not spec.gradient or spec.writes or spec.bundles or spec.destinations(arguments):
        return False
    tensors = dict(named_tensors(arguments))
    with torch.no_grad():
        if transforms.may_have_tangents() or transforms.must_see(tensors.values()):
            return False
    return all(name in spec.gradient.of for name, tensor in tensors.items() if tensor.requires_grad)


class Recorder:
    """Records calls that have the same tensors and options as `arguments`, whatever their sizes."""

    def __init__(self, spec: OpSpec, library: LibraryOp, backend: str | None, arguments: Arguments) -> None:
        assert spec.gradient
        self._spec, self._gradient, self._library, self._backend = spec, spec.gradient, library, backend
        self._operator = library.fetch(backend)
        self._names = [name for name, _ in named_tensors(arguments)]
        self._returned = len(as_tuple(spec.allocate(**arguments))) if spec.gradient.reuses and spec.allocate else None

    def __call__(self, arguments: Arguments) -> Any:
        if torch._C._are_functorch_transforms_active():  # within vmap's rule, which a call's kind does not show
            return self._library(self._backend, arguments)
        return _Call.apply(self, arguments, *(arguments[name] for name in self._names))  # type: ignore[no-untyped-call]

    def forward(self, ctx: Any, arguments: Arguments) -> Any:
        results, kept = self._with_reused(arguments) if self._gradient.reuses else (None, [])
        if not kept:
            results = self._operator(**arguments)
        ctx.save_for_backward(*(self._library.backward.to_keep(name, arguments[name]) for name in self._names), *kept)
        ctx.recorder, ctx.options = self, {name: x for name, x in arguments.items() if name not in self._names}
        return results

    def backward(self, ctx: Any, gradients: tuple[Tensor | None, ...]) -> list[Tensor | None]:
        saved = ctx.saved_tensors
        arguments, kept = ctx.options | dict(zip(self._names, saved, strict=False)), saved[len(self._names) :]
        is_watched = torch.is_grad_enabled() or transforms.must_see(each for each in gradients if each is not None)
        backward = self._library.backward
        differentiate = backward.record if is_watched else backward.compute
        found = backward.by_name(differentiate(self._backend, arguments, gradients, kept))
        needed = zip(self._names, ctx.needs_input_grad[2:], strict=True)
        return [found[name] if is_needed else None for name, is_needed in needed]

    def _with_reused(self, arguments: Arguments) -> tuple[Any, list[Tensor]]:
        """What the caller asked for, and what to keep. The caller may change the former in place."""
        try:
            results = as_tuple(self._operator(**{**arguments, **(self._gradient.reuses or {})}))
        except NoBackendError:  # the chosen backend may still take the call as the user made it
            return None, []
        returned = results[: self._returned]
        kept = [*(result.clone() for result in returned), *results[len(returned) :]]
        return returned if len(returned) > 1 else returned[0], kept


class _Call(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recorder: Recorder, arguments: Arguments, *tensors: Tensor) -> Any:
        return recorder.forward(ctx, arguments)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        return None, None, *ctx.recorder.backward(ctx, gradients)
