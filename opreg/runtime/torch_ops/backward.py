"""An operator's backward pass: computed directly, and as `torch.ops.opreg.NAME_gradients`, which torch can trace."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from opreg.core.call import as_tuple
from opreg.core.definitions import LIBRARY, define, padded
from opreg.core.errors import InvalidInputError
from opreg.core.spec import Arguments, OpSpec
from opreg.runtime.torch_ops import transforms
from opreg.runtime.torch_ops.schema import Schema

Fetch = Callable[[Any], Callable[..., Any]]


class Backward:
    def __init__(
        self, spec: OpSpec, schema: Schema, op: Any, parameters: str, fetch: Fetch, fetch_other: Fetch
    ) -> None:
        """Registers itself as the gradient of `op`, which has `parameters`.

        `fetch(backend)` returns the eager forward operator, and `fetch_other(name)` another one.
        """
        assert spec.gradient
        self._spec, self._gradient, self._schema = spec, spec.gradient, schema
        self._fetch, self._fetch_other = fetch, fetch_other
        # Each has a parameter of its own, since torch could not map the backward pass over a list.
        kinds = ("gradient", "result") if spec.gradient.reuses else ("gradient",)
        leading = [f"Tensor {kind}_{number}" for kind in kinds for number in range(len(spec.results))]
        self._leading, parameters = len(leading), ", ".join([*leading, parameters])
        self._op = define(f"{spec.name}_gradients", parameters, len(spec.gradient.of), self._run, self._fake)
        torch.library.register_autograd(op, self._differentiate, setup_context=self._keep, lib=LIBRARY)
        torch.library.register_autograd(self._op, self._refuse_second_order, lib=LIBRARY)

    def compute(
        self, backend: str | None, arguments: Arguments, gradients: Sequence[Any], results: Sequence[Tensor]
    ) -> Sequence[Tensor | None]:
        """The gradients of `Gradient.of`. `results` are those under the options of `Gradient.reuses`, or none."""
        transforms.refuse_tangents(self._spec)
        forward = (lambda **_: tuple(results) if len(results) > 1 else results[0]) if results else self._fetch(backend)
        backward = [self._fetch_other(self._gradient.backward)] if self._gradient.backward else []
        by_name = dict(zip(self._spec.results, gradients, strict=False))
        return self._gradient.compute(forward, arguments, by_name, *backward)

    def record(
        self, backend: str | None, arguments: Arguments, gradients: Sequence[Any], results: Sequence[Tensor]
    ) -> Sequence[Tensor]:
        """The same, where torch can see it."""
        count, like = len(self._spec.results), arguments[self._spec.primary]
        leading = [x for each in (gradients, results) for x in as_tuple(padded(tuple(each), count, like))]
        return as_tuple(self._op(*leading[: self._leading], backend, *self._schema.flatten(arguments)))

    def by_name(self, found: Sequence[Tensor | None]) -> dict[str, Tensor | None]:
        named = dict(zip(self._gradient.of, found, strict=True))
        return named | {name: named[twin] for name, twin in self._gradient.twins.items()}

    def to_keep(self, name: str, value: Any) -> Any:
        """An argument or, if the backward pass does not read it, its shape without its memory."""
        is_unread = self._gradient.is_linear and name in self._gradient.of and value is not None
        return value.new_empty(()).expand(value.shape) if is_unread else value

    def _keep(self, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        values = list(inputs)
        for index, slot in enumerate(self._schema.slots, start=1):
            values[index] = self.to_keep(slot.name, values[index])
        if self._gradient.reuses:  # copies, since the caller may change a result in place
            values[:0] = (result.detach().clone() for result in as_tuple(output))
        ctx.save_for_backward(*(value if isinstance(value, Tensor) else None for value in values))
        ctx.others = [None if isinstance(value, Tensor) else value for value in values]

    def _differentiate(self, ctx: Any, *gradients: Tensor) -> tuple[Any, ...]:
        values = [other if saved is None else saved for saved, other in zip(ctx.saved_tensors, ctx.others, strict=True)]
        found = self.by_name(as_tuple(self._op(*gradients, *values)))
        names = dict(enumerate((slot.name for slot in self._schema.slots), start=1))
        return tuple(found[names[i]] if is_needed is True else None for i, is_needed in enumerate(ctx.needs_input_grad))

    def _run(self, *values: Any) -> Any:
        """`values` are the results' gradients, the results if they are reused, and then those of the forward call."""
        count, reuses = len(self._spec.results), self._gradient.reuses or {}
        backend, arguments = values[self._leading], self._schema.unflatten(values[self._leading + 1 :])
        has_results = all(arguments[name] == value for name, value in reuses.items())
        with torch.no_grad():
            found = self.compute(
                backend, arguments, values[:count], values[count : self._leading] if has_results else ()
            )
        return padded(tuple(found), len(self._gradient.of), arguments[self._spec.primary])

    def _fake(self, *values: Any) -> Any:
        arguments = self._schema.unflatten(values[self._leading + 1 :])
        inputs = (None if name in self._gradient.twins else arguments[name] for name in self._gradient.of)
        empties = tuple(None if tensor is None else tensor.new_empty(tensor.shape) for tensor in inputs)
        return padded(empties, len(empties), arguments[self._spec.primary])

    def _refuse_second_order(self, ctx: Any, *gradients: Tensor) -> None:
        raise InvalidInputError(f"{self._spec.name}: its gradient has no gradient")
