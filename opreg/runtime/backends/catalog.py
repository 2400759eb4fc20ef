"""What has been declared and registered. Everyone may read the `Catalog`; the registry alone uses its editor."""

import logging
import sys
import threading
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib.metadata import EntryPoint, entry_points

from opreg.config.schema import Names
from opreg.core.errors import ConfigError, NoBackendError, UnknownOpError, unknown
from opreg.core.forks import delaying_forks
from opreg.core.spec import OpSpec
from opreg.runtime.backends.implementation import REFERENCE, Backend, Implementation

log = logging.getLogger("opreg")


@dataclass
class Tables:
    specs: dict[str, OpSpec] = field(default_factory=dict)
    built_in: dict[str, OpSpec] = field(default_factory=dict)  # those too that a plugin's declaration shadows
    backends: dict[str, Backend] = field(default_factory=dict)
    variants: dict[tuple[OpSpec, str], tuple[Implementation, ...]] = field(default_factory=dict)
    failures: dict[Implementation, str] = field(default_factory=dict)


class Catalog:
    def __init__(self, tables: Tables, discover: Callable[[], None]) -> None:
        self._tables, self._discover = tables, discover

    def specs(self) -> Mapping[str, OpSpec]:
        self._discover()
        return dict(self._tables.specs)

    def spec(self, name: str, *, built_in: bool = False) -> OpSpec:
        """`built_in` looks past a plugin's declaration of the same name."""
        known = self._tables.built_in if built_in else self.specs()
        if name not in known:
            raise UnknownOpError(unknown("operator", name, known))
        return known[name]

    def is_built_in(self, spec: OpSpec) -> bool:
        return self._tables.built_in.get(spec.name) is spec

    def backends(self) -> Mapping[str, Backend]:
        """In the built-in order: by rank, then by name."""
        self._discover()
        return dict(sorted(self._tables.backends.items(), key=lambda item: (item[1].rank, item[0])))

    def backend(self, name: str) -> Backend:
        if name == REFERENCE:
            return Backend(name)
        if name not in self._tables.backends and name not in self.backends():
            raise NoBackendError(unknown("backend", name, [*self._tables.backends, REFERENCE]))
        return self._tables.backends[name]

    def variants(self, spec: OpSpec, backend: str) -> Sequence[Implementation]:
        """The backend's implementations of the operator, in the order in which they are asked."""
        if backend != REFERENCE:
            self._discover()
        return self._tables.variants.get((spec, backend), ())

    def failure(self, implementation: Implementation) -> str | None:
        """Why it, or its whole backend, is skipped from now on."""
        return self.backend(implementation.backend).failure or self._tables.failures.get(implementation)

    def names(self) -> Names:
        specs = self.specs()
        variants = (each.name for group in list(self._tables.variants.values()) for each in group if each.variant)
        dtypes = {dtype for spec in specs.values() for dtype in spec.dtypes}
        with_phases = [name for name, spec in specs.items() if spec.phase]
        return Names({*self._tables.backends, *variants}, specs.keys(), with_phases, dtypes)


class CatalogEditor:
    def __init__(self, on_change: Callable[[], None]) -> None:
        self.tables = Tables()
        self.catalog = Catalog(self.tables, self.discover)
        self._on_change = on_change
        self._discovery = threading.RLock()
        self._pending: list[EntryPoint] | None = None
        self._depth, self._is_complete = 0, False

    def discover(self) -> None:
        """Import every installed backend, once. Other threads wait until all have registered.

        A plugin that asks the registry for something during its import comes back here, and finds the rest.
        """
        if self._is_complete:
            return
        with delaying_forks(), self._discovery:
            if self._pending is None:
                self._pending = list(self._installed)
            while self._pending:
                entry, imported = self._pending.pop(0), set(sys.modules)
                self._depth += 1
                try:
                    self._load(entry)
                except BaseException:  # such as Ctrl-C, which is no fault of the backend's
                    self._pending.insert(0, entry)
                    self._unload(entry, imported)
                    raise
                finally:
                    self._depth -= 1
            self._is_complete = self._depth == 0

    def spec_to_implement(self, op: str, backend: str) -> OpSpec:
        """While an installed backend registers, the others wait: a plugin might shadow an operator that is to come."""
        has_begun = any(entry.name == backend and entry.module in sys.modules for entry in self._installed)
        return self.tables.specs[op] if has_begun and op in self.tables.specs else self.catalog.spec(op)

    @cached_property
    def _installed(self) -> Sequence[EntryPoint]:
        return list(entry_points(group="opreg.backends"))

    def _load(self, entry: EntryPoint) -> None:
        try:
            entry.load()
        except (Exception, SystemExit) as error:  # a stranger's module may raise anything
            package = entry.module.partition(".")[0]
            for key, variants in list(self.tables.variants.items()):
                if key[1] != REFERENCE:
                    self.tables.variants[key] = tuple(each for each in variants if each.package != package)
            failure = f"importing {entry.value} failed: {type(error).__name__}: {error}"
            self.tables.backends[entry.name] = Backend(entry.name, failure=failure)
            log.warning("opreg: skipping backend %r: %s", entry.name, failure)
            self._on_change()

    def _unload(self, entry: EntryPoint, imported: Collection[str]) -> None:
        """Undo an import that was cut short, so that the next call can start it anew."""
        package = entry.module.partition(".")[0]
        begun = {name for name in list(sys.modules) if name.partition(".")[0] == package and name not in imported}
        for name in begun:
            del sys.modules[name]
        for name, spec in list(self.tables.specs.items()):
            home = spec.reference.__module__
            if home.partition(".")[0] == package and home not in imported:
                del self.tables.specs[name]
        self.tables.specs |= self.tables.built_in | self.tables.specs

    def mark_failed(self, implementation: Implementation, what: str, error: BaseException) -> str:
        """Skip this one implementation from now on, and say so once."""
        if implementation not in self.tables.failures:
            failure = self.tables.failures[implementation] = f"{what} failed: {type(error).__name__}: {error}"
            log.warning("opreg: skipping backend %r for %s: %s", implementation.name, implementation.spec.name, failure)
            self._on_change()
        return self.tables.failures[implementation]

    def add_spec(self, spec: OpSpec, *, built_in: bool) -> None:
        _check_name("operator", spec.name)
        earlier = self.tables.specs.get(spec.name)
        if earlier and (earlier is spec or not self.catalog.is_built_in(earlier)):
            raise ConfigError(f"the operator {spec.name!r} is declared already")
        reference = Implementation(
            spec,
            REFERENCE,
            spec.reference,
            dtypes=spec.dtypes,
            features=spec.all_features,
            same_bits=True,
            symbolic=True,
        )
        if earlier:
            self.discover()  # first, so that the installed backends implement the built-in operator
            warnings.warn(
                f"opreg has an operator {spec.name!r} built in. registry.get({spec.name!r}) now returns the one that "
                f"{spec.reference.__module__} declares, while opreg.{spec.name} stays the built-in one. "
                "Rename yours to end this warning.",
                stacklevel=3,
            )
        self.tables.variants[spec, REFERENCE] = (reference,)
        self.tables.specs[spec.name] = spec
        if built_in:
            self.tables.built_in[spec.name] = spec

    def add_backend(self, backend: Backend) -> None:
        _check_name("backend", backend.name)
        if backend.name == REFERENCE:
            raise ConfigError(f"the name {REFERENCE!r} belongs to the operators' references")
        self.tables.backends[backend.name] = backend
        self._on_change()

    def add_implementation(self, new: Implementation) -> None:
        if new.variant is not None:
            _check_name("variant", new.variant)
        key = new.spec, new.backend
        backend = self.tables.backends.get(new.backend) or Backend(new.backend)
        variants = {each.variant: each for each in self.tables.variants.get(key, ())}
        if (earlier := variants.get(new.variant)) and new.backend != REFERENCE:
            # A notebook cell that runs again replaces its own function, but nobody replaces another's.
            clash = f"{earlier.function_name} implements {new.spec.name} for backend {new.name!r} already"
            if earlier.function.__module__ != new.function.__module__:
                raise ConfigError(f"{clash}; to add a kernel, give it a variant= of its own")
            if earlier.function_name != new.function_name:
                warnings.warn(f"{clash}, and is replaced. To keep both, give each a variant=.", stacklevel=3)
        self.add_backend(replace(backend, failure=None))
        self.tables.variants[key] = tuple((variants | {new.variant: new}).values())
        self._on_change()


def _check_name(kind: str, name: str) -> None:
    if not (isinstance(name, str) and name.replace("-", "_").isidentifier() and name == name.lower()):
        raise ConfigError(f"the {kind} name {name!r} must be lower-case letters, digits, '_' and '-'")
