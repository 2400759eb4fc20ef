"""What `registry.get` returns."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from opreg.core.errors import NoBackendError, unknown
from opreg.core.spec import OpSpec
from opreg.runtime.backends.implementation import REFERENCE, qualified
from opreg.runtime.backends.selection import Explanation
from opreg.runtime.dispatch.dispatcher import Dispatcher
from opreg.runtime.dispatch.state import state
from opreg.runtime.torch_ops.library import LibraryOp


class Operator:
    """A callable with the operator's signature. Each is of a class of its own, which has the real `__call__`."""

    __call__: Callable[..., Any]

    def __init__(self, declaration: "Declaration", dispatcher: Dispatcher) -> None:
        self._declaration, self._dispatcher = declaration, dispatcher
        self.__name__ = dispatcher.spec.name

    def explain(self, *args: Any, **kwargs: Any) -> Explanation:
        """Say which backend would serve this call, and why each other would not. Runs and builds nothing."""
        spec = self._dispatcher.spec
        call = spec.describe(spec.bind(*args, **kwargs))
        call = replace(call, capturing=call.device.type == "cuda" and torch.cuda.is_current_stream_capturing())
        return self._dispatcher.selector.explain(state.policy().on(call.device), call)

    def check(self, *args: Any, backend: str | None = None, **kwargs: Any) -> float:
        """Run this call on copies; return its largest error against the reference, or raise ParityError."""
        if backend is not None:
            return self._declaration.operator(backend).check(*args, **kwargs)
        return self._dispatcher.verify(self._dispatcher.spec.bind(*args, **kwargs))

    def __repr__(self) -> str:
        named = qualified(self._dispatcher.selector.backend, self._dispatcher.selector.variant)
        return f"<opreg operator {self.__name__}{f' on {named}' if named else ''}>"

    def __reduce__(self) -> tuple[Any, ...]:
        selector = self._dispatcher.selector
        return _fetch, (self.__name__, selector.backend, selector.variant, state.catalog.is_built_in(selector.spec))


class Declaration:
    """One declared operator: its `torch.ops` twin, and an `Operator` for each way of naming a backend."""

    def __init__(self, spec: OpSpec) -> None:
        self.spec = spec
        self._operators: dict[str | None, Operator] = {}
        # A built-in operator never means a plugin's by the same name.
        siblings = _built_in_libraries if state.catalog.is_built_in(spec) else _libraries
        self.library = siblings[spec.name] = _libraries[spec.name] = LibraryOp(spec, self._named, siblings)
        declarations[spec] = self
        for backend in (None, REFERENCE):  # made now, since torch.compile cannot trace their making
            self.operator(backend)

    def operator(self, backend: str | None = None, variant: str | None = None) -> Operator:
        name = qualified(backend, variant)
        if name not in self._operators:
            self._operators.setdefault(name, self._make(backend, variant))
        return self._operators[name]

    def _named(self, name: str | None) -> Operator:
        return self._operators.get(name) or self.operator(*str(name).split("/"))

    def _make(self, backend: str | None, variant: str | None) -> Operator:
        if backend is not None:
            state.catalog.backend(backend)
        if variant is not None:
            known = [each.variant for each in state.catalog.variants(self.spec, backend or "") if each.variant]
            if variant not in known:
                cause = unknown("variant", variant, known) if known else "variant= needs a backend= that has variants"
                raise NoBackendError(f"{self.spec.name}: {cause}")
        selector = state.selector(self.spec, backend, variant)
        dispatcher = Dispatcher(selector, self.library)
        members = {"__call__": dispatcher.call, "__doc__": self.spec.reference.__doc__, "__module__": "opreg"}
        operator: Operator = type(self.spec.name, (Operator,), members)(self, dispatcher)
        return operator


declarations: dict[OpSpec, Declaration] = {}
_libraries: dict[str, LibraryOp] = {}
_built_in_libraries: dict[str, LibraryOp] = {}


def built_in(name: str, backend: str | None = None) -> Any:
    """That operator, even if a plugin shadows its name."""
    return _fetch(name, backend, is_built_in=True)


def _fetch(name: str, backend: str | None, variant: str | None = None, is_built_in: bool = False) -> Any:
    return declarations[state.catalog.spec(name, built_in=is_built_in)].operator(backend, variant)
