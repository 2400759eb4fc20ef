"""An operator as `torch.ops.opreg.NAME`, which torch.compile and autograd can record.

Its kernel is the ordinary eager call, so checks and selection happen when it runs, not when it is traced.
"""

from collections.abc import Callable, Mapping
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from opreg.core.call import as_tuple
from opreg.core.errors import InvalidInputError
from opreg.core.spec import Arguments, OpSpec, caches_of
from opreg.runtime.schema import Schema

_LIBRARY = torch.library.Library("opreg", "FRAGMENT")


class LibraryOp:
    def __init__(
        self, spec: OpSpec, fetch: Callable[..., Callable[..., Any]], others: Mapping[str, "LibraryOp"]
    ) -> None:
        """`fetch(backend)` returns the eager operator. `others` are those that the spec may name."""
        self._spec, self.fetch, self._others = spec, fetch, others
        self._caches = tuple(caches_of(spec))
        self._differentiable = tuple(spec.gradient.of) if spec.gradient else ()
        try:
            self.schema = Schema(spec)
        except KeyError as error:
            self._obstacle: str | None = f"torch.library has no type for an argument annotated {error}"
            return
        self._obstacle = None
        parameters = f"str? backend, {self.schema.declaration(spec.writes)}"
        self.op = _define(spec.name, parameters, len(spec.results), self._forward, self._fake)
        if spec.gradient:
            parameters = f"Tensor[] gradients, {parameters}"
            self._backward_op = _define(
                f"{spec.name}_gradients", parameters, len(spec.gradient.of), self._backward, self._fake_backward
            )
            torch.library.register_autograd(self.op, self._differentiate, setup_context=self._keep, lib=_LIBRARY)
            torch.library.register_autograd(self._backward_op, self._refuse_second_order, lib=_LIBRARY)

    def __call__(self, backend: str | None, arguments: Arguments) -> Any:
        """torch.compile traces this."""
        spec = self._spec
        if self._obstacle:
            raise InvalidInputError(f"{spec.name} runs only eagerly, on plain tensors: {self._obstacle}")
        for slot, value in zip(self.schema.slots, self.schema.flatten(arguments), strict=True):
            is_wanted = isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled()
            if is_wanted and slot.name not in self._differentiable:
                raise InvalidInputError(
                    f"{spec.name}: {slot.name} requires a gradient, which this operator does not compute; "
                    "detach it, or call under torch.no_grad() or torch.inference_mode()"
                )
        # Inductor copies the second of two written views of one storage and, with dynamic shapes, misplaces
        # them. So caches are made static and, if they share a storage, written one at a time.
        caches = [arguments[name] for name in self._caches if arguments[name] is not None]
        if caches and torch.compiler.is_dynamo_compiling():
            for cache in caches:
                torch._dynamo.mark_static(cache)
            if spec.apart and len(_storages(caches)) < len(caches):
                return spec.apart(lambda op, given: self._others[op].record(backend, given), arguments)
        return self.record(backend, arguments)

    def record(self, backend: str | None, arguments: Arguments) -> Any:
        spec, given = self._spec, dict(arguments)
        varying = [name for name in spec.writes if name not in self._caches and arguments[name] is not None]
        for name in varying:  # their tokens vary, so they cannot be static
            given[name] = arguments[name].clone()
        returned = self.op(backend, *self.schema.flatten(given))
        for name in varying:
            arguments[name].copy_(given[name])
        destinations = spec.destinations(arguments)
        results = list(as_tuple(returned))
        for number, name in enumerate(spec.results):
            if name in destinations:
                results[number] = _deliver(spec.name, name, results[number], arguments[name])
        if spec.allocate is None:
            return tuple(results) if len(results) > 1 else results[0] if results else None
        form = spec.allocate(**arguments)
        if not isinstance(form, tuple):
            return results[0]
        return tuple(None if empty is None else results[number] for number, empty in enumerate(form))

    def _padded(self, results: Any, number: int, arguments: Arguments) -> Any:
        """torch wants the same number of tensors from every call."""
        primary, given = arguments[self._spec.primary], (*as_tuple(results), *[None] * number)[:number]
        tensors = tuple(primary.new_empty(0) if result is None else result.contiguous() for result in given)
        return tensors if number > 1 else tensors[0] if number else None

    def _forward(self, backend: str | None, *values: Any) -> Any:
        arguments = self.schema.unflatten(values)
        with torch.no_grad():
            return self._padded(self.fetch(backend)(**arguments), len(self._spec.results), arguments)

    def _fake(self, backend: str | None, *values: Any) -> Any:
        spec, arguments = self._spec, self.schema.unflatten(values)
        results = (spec.allocate or spec.reference)(**arguments) if spec.results else None
        return self._padded(results, len(spec.results), arguments)

    def _keep(self, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        assert self._spec.gradient
        values = list(inputs)
        for index, slot in enumerate(self.schema.slots, start=1):
            if self._spec.gradient.is_linear and slot.name in self._differentiable and values[index] is not None:
                values[index] = values[index].new_empty(()).expand(values[index].shape)
        ctx.save_for_backward(*(value if isinstance(value, Tensor) else None for value in values))
        ctx.others = [None if isinstance(value, Tensor) else value for value in values]

    def _differentiate(self, ctx: Any, *gradients: Tensor) -> tuple[Any, ...]:
        values = [other if saved is None else saved for saved, other in zip(ctx.saved_tensors, ctx.others, strict=True)]
        found = dict(zip(self._differentiable, as_tuple(self._backward_op(list(gradients), *values)), strict=True))
        wanted = zip(self.schema.slots, ctx.needs_input_grad[1:], strict=True)
        return None, *(found[slot.name] if is_needed is True else None for slot, is_needed in wanted)

    def _backward(self, gradients: list[Tensor], backend: str | None, *values: Any) -> Any:
        assert self._spec.gradient
        arguments, by_name = (self.schema.unflatten(values), dict(zip(self._spec.results, gradients, strict=True)))
        gradient = self._spec.gradient
        backward = [self._others[gradient.backward].fetch(None)] if gradient.backward else []
        with torch.no_grad():
            found = gradient.compute(self.fetch(backend), arguments, by_name, *backward)
        return self._padded(tuple(found), len(self._differentiable), arguments)

    def _fake_backward(self, gradients: list[Tensor], backend: str | None, *values: Any) -> Any:
        arguments = self.schema.unflatten(values)
        inputs = (arguments[name] for name in self._differentiable)
        empties = tuple(None if tensor is None else tensor.new_empty(tensor.shape) for tensor in inputs)
        return self._padded(empties, len(self._differentiable), arguments)

    def _refuse_second_order(self, ctx: Any, *gradients: Tensor) -> None:
        raise InvalidInputError(f"{self._spec.name}: its gradient has no gradient")


def _define(name: str, parameters: str, results: int, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    names = (name.replace("-", "_") + (f"_{serial}" if serial else "") for serial in count())
    free = next(name for name in names if not hasattr(torch.ops.opreg, name))
    _LIBRARY.define(f"{free}({parameters}) -> ({', '.join(['Tensor'] * results)})", tags=[torch.Tag.pt2_compliant_tag])
    _LIBRARY.impl(free, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"opreg::{free}", fake, lib=_LIBRARY)
    return getattr(torch.ops.opreg, free).default


def _one_for_each_storage(tensors: list[Tensor]) -> Tensor:
    return tensors[0].new_empty(len({StorageWeakRef(tensor.untyped_storage()) for tensor in tensors}))


# Traced code cannot see storages, but it can see the length of this operator's result.
_storages = _define("count_storages", "Tensor[] tensors", 1, _one_for_each_storage, _one_for_each_storage)


def _deliver(op: str, name: str, result: Tensor, destination: Tensor) -> Tensor:
    if destination.shape != result.shape or destination.dtype != result.dtype:
        raise InvalidInputError(f"{op}: {name} must have the shape and the dtype of the result")
    return destination.copy_(result)
