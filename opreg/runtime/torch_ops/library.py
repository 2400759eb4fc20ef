"""An operator as `torch.ops.opreg.NAME`, which torch's compiler, tracers, autograd and vmap can see.

Its kernel is the ordinary eager call, so checks and selection happen when it runs, not when it is traced.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from opreg.core.call import Bundle, as_tuple, named_tensors
from opreg.core.definitions import LIBRARY, define, padded
from opreg.core.errors import InvalidInputError, NoBackendError
from opreg.core.spec import OUT, Arguments, OpSpec
from opreg.core.validation import is_plain
from opreg.runtime.tensors.temporaries import through_temporaries, with_copies
from opreg.runtime.torch_ops import transforms
from opreg.runtime.torch_ops.backward import Backward
from opreg.runtime.torch_ops.graph_inputs import note_written
from opreg.runtime.torch_ops.schema import Inexpressible, Schema
from opreg.runtime.torch_ops.views import write_through_bases


class LibraryOp:
    def __init__(
        self, spec: OpSpec, fetch: Callable[[str | None], Callable[..., Any]], others: Mapping[str, "LibraryOp"]
    ) -> None:
        """`fetch(backend)` returns the eager operator. `others` are those that the spec may name."""
        self._spec, self.fetch, self._others = spec, fetch, others
        self._names, self._caches = tuple(spec.signature.parameters), tuple(spec.caches)
        self._differentiable = tuple(spec.gradient.of) if spec.gradient else ()
        try:
            self.schema = Schema(spec)
        except Inexpressible as error:
            self.obstacle: str | None = str(error)
            return
        self.obstacle = None
        parameters, results = f"str? backend, {self.schema.declaration(())}", len(spec.results)
        writing = f"str? backend, {self.schema.declaration(spec.writes)}"
        self.op = define(spec.name, writing, results, self._forward, self._fake)
        torch.library.register_vmap(self.op, self._map, lib=LIBRARY)
        if spec.writes:  # `torch.func.functionalize` takes no operator that writes
            on_copies = (partial(self._on_copies, run) for run in (self._forward, self._fake))
            self._functional_op = define(f"{spec.name}_functional", parameters, results + len(spec.writes), *on_copies)
            write_through_bases(self.op, parameters, self._forward, self._fake)
        if spec.gradient:
            self.backward = Backward(
                spec, self.schema, self.op, parameters, fetch, lambda name: others[name].fetch(None)
            )

    def __call__(self, backend: str | None, arguments: Arguments) -> Any:
        """torch.compile traces this."""
        spec = self._spec
        if self.obstacle:
            raise InvalidInputError(f"{spec.name} runs only eagerly, on plain tensors: {self.obstacle}")
        learnt = [name for name, x in named_tensors(arguments) if x.requires_grad and torch.is_grad_enabled()]
        for name in learnt:
            if name not in self._differentiable and name != OUT:
                raise InvalidInputError(
                    f"{spec.name}: {name} requires a gradient, which this operator does not compute; "
                    "detach it, or call under torch.no_grad() or torch.inference_mode()"
                )
        for name in (*spec.writes, *spec.destinations(arguments)):
            if isinstance(arguments[name], Tensor):
                note_written(arguments[name])
        # Inductor copies the second of two written views of one storage and, with dynamic shapes, misplaces
        # them. So caches are made static and, if they share a storage, written one at a time.
        caches = [arguments[name] for name in self._caches if arguments[name] is not None]
        if caches and torch.compiler.is_compiling():
            for cache in caches if torch.compiler.is_dynamo_compiling() else ():
                torch._dynamo.mark_static(cache)
            if spec.apart and len(_storages(caches)) < len(caches):
                return self._record_apart(backend, arguments, _copies)
        elif spec.apart and len(caches) > 1 and any(map(transforms.is_functional, caches)):
            return self._record_apart(backend, arguments, lambda rows: [tensor.clone() for tensor in rows])
        may_learn = torch.is_grad_enabled() and torch._C._are_functorch_transforms_active()  # vmap hides requires_grad
        if not (spec.gradient and (learnt or may_learn)):
            return self._record(backend, arguments)
        kept = self._differentiable if not spec.gradient.is_linear and spec.destinations(arguments) else ()
        if learnt and spec.gradient.reuses:
            try:
                return self._record(backend, arguments, kept, spec.gradient.reuses)
            except NoBackendError:  # the chosen backend may still take the call as the user made it
                pass
        return self._record(backend, arguments, kept)

    def _record_apart(self, backend: str | None, arguments: Arguments, copy: Callable[..., list[Tensor]]) -> Any:
        """The rows to store may come from the caches, so all are read before the first part writes."""
        spec = self._spec
        assert spec.apart
        if spec.primary not in spec.writes:  # otherwise its first part computes the rows
            given = {name: x for name, x in named_tensors(arguments) if name in self._names and name not in spec.writes}
            rows = [name for name, x in given.items() if x.is_floating_point() and x.dim() > 1]
            arguments = arguments | dict(zip(rows, copy([given[name] for name in rows]), strict=True))
        return spec.apart(partial(self._record_part, backend), arguments)

    def _record(
        self,
        backend: str | None,
        arguments: Arguments,
        kept: Sequence[str] = (),
        options: Mapping[str, object] | None = None,
    ) -> Any:
        """`kept` for the backward pass are copies, since the results may overwrite the arguments."""
        return through_temporaries(
            self._spec, arguments, self._caches, lambda given: self._call_op(backend, with_copies(given, kept), options)
        )

    def apart(self, backend: str | None, arguments: Arguments) -> Any:
        """Write one cache at a time, eagerly."""

        def run(op: str, given: Arguments) -> Any:
            other, named, own = self._part(backend, op, given)
            return other.fetch(named)(**own)

        assert self._spec.apart
        return self._spec.apart(run, arguments)

    def _record_part(self, backend: str | None, op: str, given: Arguments) -> Any:
        other, named, own = self._part(backend, op, given)
        return other._record(named, own)

    def _part(self, backend: str | None, op: str, given: Arguments) -> tuple["LibraryOp", str | None, Arguments]:
        """Who does a part of this operator's work, on what. A variant's name means nothing to another operator."""
        other = self._others[op]
        named = backend if backend is None or other is self else backend.partition("/")[0]
        return other, named, {name: value for name, value in given.items() if name in other._names}

    def _call_op(self, backend: str | None, arguments: Arguments, options: Mapping[str, object] | None) -> Any:
        """Results that only `options` ask for are not returned."""
        spec, given = self._spec, {**arguments, **(options or {})}
        values = self.schema.flatten(given, _token_of)
        written = [arguments[name] for name in spec.writes]
        if not torch.compiler.is_dynamo_compiling() and any(
            x is not None and transforms.is_functional(x) for x in written
        ):
            results = as_tuple(self._functional_op(backend, *values))
            for tensor, contents in zip(written, results[len(spec.results) :], strict=True):
                if tensor is not None:
                    tensor.copy_(contents)
            results = results[: len(spec.results)]
        else:
            results = as_tuple(self.op(backend, *values))
        if spec.allocate is None:
            return results if len(results) > 1 else results[0] if results else None
        form = spec.allocate(**arguments)
        if not isinstance(form, tuple):
            return results[0]
        return tuple(None if empty is None else results[number] for number, empty in enumerate(form))

    def _forward(self, backend: str | None, *values: Any) -> Any:
        transforms.refuse_tangents(self._spec)
        arguments = self.schema.unflatten(values)
        with torch.no_grad():
            return padded(self.fetch(backend)(**arguments), len(self._spec.results), arguments[self._spec.primary])

    def _fake(self, backend: str | None, *values: Any) -> Any:
        spec, arguments = self._spec, self.schema.unflatten(values)
        for name in spec.writes:  # for those who call `torch.ops.opreg`, as an exported program does
            if arguments[name] is not None:
                note_written(arguments[name])
        results = (spec.allocate or spec.reference)(**arguments) if spec.results else None
        return padded(results, len(spec.results), arguments[self._spec.primary])

    def _on_copies(self, run: Callable[..., Any], backend: str | None, *values: Any) -> Any:
        """The results, and then what the written arguments would become."""
        spec, arguments = self._spec, self.schema.unflatten(values)
        copies = {name: None if arguments[name] is None else arguments[name].clone() for name in spec.writes}
        results = as_tuple(run(backend, *self.schema.flatten(arguments | copies)))
        return padded((*results, *copies.values()), len(results) + len(copies), arguments[self._spec.primary])

    def _map(self, info: Any, dims: Sequence[Any], backend: str | None, *values: Any) -> tuple[Any, Any]:
        """vmap, as a loop over the mapped dimension."""
        spec, slots = self._spec, list(zip(self.schema.slots, values, dims[1:], strict=False))
        for slot, value, dim in slots:
            if slot.name in spec.writes and value is not None and dim is None:
                raise InvalidInputError(f"{spec.name}: under vmap, {slot.name} must be mapped too, since it is written")
        if info.batch_size == 0:
            raise InvalidInputError(f"{spec.name}: vmap's dimension is empty, but must have at least one element")
        slots = [(slot, None, None) if slot.is_token else (slot, x, dim) for slot, x, dim in slots]  # no shared plan
        calls = [
            self.schema.unflatten([x.select(dim, index) if type(dim) is int else x for _, x, dim in slots])
            for index in range(info.batch_size)
        ]
        if spec.writes and not transforms.is_recording() and all(is_plain(x) for _, x in named_tensors(calls[0])):
            spec.describe(calls[0])
            for arguments in calls:  # before the first writes
                transforms.check_readable_values(spec, arguments)
        run, count = self.fetch(backend), len(spec.results)
        results = [as_tuple(padded(run(**arguments), count, arguments[spec.primary])) for arguments in calls]
        stacked = tuple(map(torch.stack, zip(*results, strict=True)))
        return (stacked, (0,) * len(stacked)) if len(stacked) > 1 else (stacked[0], 0) if stacked else (None, None)


def _one_for_each_storage(tensors: list[Tensor]) -> Tensor:
    return tensors[0].new_empty(len({StorageWeakRef(tensor.untyped_storage()) for tensor in tensors}))


def _empty_beside(tensors: list[Tensor]) -> Tensor:
    return tensors[0].new_empty(0)


def _contiguous_copies(tensors: list[Tensor]) -> list[Tensor]:
    return [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors]


# Opaque, since Inductor would compute a copy where it is used, after its source has been overwritten.
_copies = define("copies", "Tensor[] tensors", None, _contiguous_copies, _contiguous_copies)
# Traced code cannot see storages, but it can see the length of this operator's result.
_storages = define("count_storages", "Tensor[] tensors", 1, _one_for_each_storage, _one_for_each_storage)
# Opaque, so that a compiler cannot give two bundles the same buffer.
_new_token = define("new_token", "Tensor[] tensors", 1, _empty_beside, _empty_beside)


def _token_of(bundle: Bundle) -> Tensor | None:
    """See `PagedBatch`. A bundle that was made in compiled code gets its token there, anew in each run."""
    token: list[Tensor] | None = getattr(bundle, "_token", None)
    if token is None:
        return None
    if not token:
        token.append(_new_token([tensor for _, tensor in named_tensors(bundle.members())]))
    return token[0]
