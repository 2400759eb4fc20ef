"""What has been declared and registered, and finding it through entry points."""

import logging
import threading
from collections.abc import Callable
from importlib.metadata import EntryPoint, entry_points

from opreg.config.schema import Names
from opreg.core.errors import ConfigError, NoBackendError, UnknownOpError, unknown
from opreg.core.spec import OpSpec
from opreg.runtime.implementation import REFERENCE, Backend, Implementation

log = logging.getLogger("opreg")


class Catalog:
    def __init__(self, on_change: Callable[[], None]) -> None:
        self.specs: dict[str, OpSpec] = {}
        self.backends: dict[str, Backend] = {}
        self.implementations: dict[tuple[str, str], Implementation] = {}
        self._on_change = on_change
        self._discovery = threading.RLock()
        self._pending: list[EntryPoint] | None = None

    def discover(self) -> None:
        """Import every installed backend, once. Other threads wait until all have registered.

        A plugin that asks the registry for something during its import comes back here, and finds the rest.
        """
        with self._discovery:
            if self._pending is None:
                self._pending = list(entry_points(group="opreg.backends"))
            while self._pending:
                self._load(self._pending.pop(0))

    def _load(self, entry: EntryPoint) -> None:
        before = set(self.implementations)
        try:
            entry.load()
        except (Exception, SystemExit) as error:  # a stranger's module may raise anything
            package = entry.module.partition(".")[0]
            for key in set(self.implementations) - before:
                if key[1] != REFERENCE and self.implementations[key].module.partition(".")[0] == package:
                    del self.implementations[key]
            self.mark_failed(entry.name, f"importing {entry.value} failed", error)

    def mark_failed(self, name: str, what: str, error: BaseException) -> None:
        backend = self.backends.setdefault(name, Backend(name))
        if backend.failure is None:
            backend.failure = f"{what}: {type(error).__name__}: {error}"
            log.warning("opreg: skipping backend %r: %s", name, backend.failure)
            self._on_change()

    def spec(self, name: str) -> OpSpec:
        if name not in self.specs:
            self.discover()
        if name not in self.specs:
            raise UnknownOpError(unknown("operator", name, self.specs))
        return self.specs[name]

    def backend(self, name: str) -> Backend:
        """The backend of that name, new if need be."""
        _check_name("backend", name)
        if name == REFERENCE:
            raise ConfigError(f"the name {REFERENCE!r} belongs to the operators' references")
        return self.backends.setdefault(name, Backend(name))

    def add_spec(self, spec: OpSpec) -> None:
        _check_name("operator", spec.name)
        if spec.name in self.specs:
            raise ConfigError(f"the operator {spec.name!r} is declared already")
        if spec.primary not in spec.signature.parameters:
            raise ConfigError(f"{spec.name}: {unknown('primary', spec.primary, spec.signature.parameters)}")
        if not spec.cases:
            raise ConfigError(f"{spec.name}: an operator needs at least one case")
        self.implementations[spec.name, REFERENCE] = Implementation(
            spec, REFERENCE, spec.reference, features=spec.all_features, same_bits=True
        )
        self.specs[spec.name] = spec

    def add_implementation(self, implementation: Implementation) -> None:
        op, name = implementation.spec.name, self.backend(implementation.backend).name
        earlier = self.implementations.get((op, name))
        # A notebook cell that runs again replaces its own function, but nobody replaces another's.
        if earlier and earlier.module != implementation.module:
            raise ConfigError(f"{earlier.module} implements {op} for backend {name!r} already")
        if earlier:
            self.backends[name].failure = None
        self.implementations[op, name] = implementation
        self._on_change()

    def order(self) -> list[str]:
        """The built-in order: by rank, then by name."""
        self.discover()
        return sorted(self.backends, key=lambda name: (self.backends[name].rank, name))

    def check_backend(self, name: str, *others: str) -> None:
        if name not in (known := [*self.order(), *others]):
            raise NoBackendError(unknown("backend", name, known))

    def names(self) -> Names:
        self.discover()
        return Names(backend=self.backends.keys(), operator=self.specs.keys())


def _check_name(kind: str, name: str) -> None:
    if not (isinstance(name, str) and name.replace("-", "_").isidentifier() and name == name.lower()):
        raise ConfigError(f"the {kind} name {name!r} must be lower-case letters, digits, '_' and '-'")
