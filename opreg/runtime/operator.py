"""What `registry.get` returns."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from opreg.core.errors import NoBackendError, unknown
from opreg.core.spec import OpSpec
from opreg.runtime.implementation import REFERENCE, qualified
from opreg.runtime.library import LibraryOp
from opreg.runtime.router import Router
from opreg.runtime.selection import Explanation
from opreg.runtime.state import state


class Operator:
    """A callable with the operator's signature. Each is of a class of its own, which has the real `__call__`."""

    __call__: Callable[..., Any]

    def __init__(self, declaration: "Declaration", router: Router) -> None:
        self._declaration, self._router = declaration, router
        self.__name__ = router.spec.name

    def explain(self, *args: Any, **kwargs: Any) -> Explanation:
        """Say which backend would serve this call, and why each other would not. Runs and builds nothing."""
        spec = self._router.spec
        call = spec.describe(spec.bind(*args, **kwargs))
        call = replace(call, capturing=call.device.type == "cuda" and torch.cuda.is_current_stream_capturing())
        return self._router.selector.explain(state.policy().on(call.device), call)

    def check(self, *args: Any, backend: str | None = None, **kwargs: Any) -> float:
        """Run this call on copies; return its largest error against the reference, or raise ParityError."""
        if backend is not None:
            return self._declaration.operator(backend).check(*args, **kwargs)
        return self._router.verify(self._router.spec.bind(*args, **kwargs))

    def __repr__(self) -> str:
        named = qualified(self._router.selector.backend, self._router.selector.variant)
        return f"<opreg operator {self.__name__}{f' on {named}' if named else ''}>"

    def __reduce__(self) -> tuple[Any, ...]:
        selector = self._router.selector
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
        router = Router(selector, self.library)
        members = {"__call__": router.call, "__doc__": self.spec.reference.__doc__, "__module__": "opreg"}
        operator: Operator = type(self.spec.name, (Operator,), members)(self, router)
        return operator


declarations: dict[OpSpec, Declaration] = {}
_libraries: dict[str, LibraryOp] = {}
_built_in_libraries: dict[str, LibraryOp] = {}


def built_in(name: str, backend: str | None = None) -> Any:
    """That operator, even if a plugin shadows its name."""
    return _fetch(name, backend, is_built_in=True)


def _fetch(name: str, backend: str | None, variant: str | None = None, is_built_in: bool = False) -> Any:
    return declarations[state.catalog.spec(name, built_in=is_built_in)].operator(backend, variant)


_fetch.__module__ = "opreg.operator"  # the name in every release's pickles
