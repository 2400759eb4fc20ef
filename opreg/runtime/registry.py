"""The registry: opreg's front door."""

import contextvars
import os
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import torch

from opreg import ops
from opreg.config import schema
from opreg.config.policy import Policy, Scope, Settings
from opreg.core import machine
from opreg.core.call import Call
from opreg.core.dtypes import FLOATS, parse_dtype
from opreg.core.errors import InvalidInputError, NoBackendError, unknown
from opreg.core.machine import is_device
from opreg.core.spec import OpSpec
from opreg.runtime import verification
from opreg.runtime.catalog import Catalog
from opreg.runtime.fastpath import Memory
from opreg.runtime.implementation import DEFAULT_RANK, REFERENCE, Implementation
from opreg.runtime.library import LibraryOp
from opreg.runtime.operator import Operator
from opreg.runtime.selection import Explanation, Report

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Registry:
    """Knows the operators and their implementations, and picks one for each call.

    >>> rope = registry.get("rope")
    >>> with registry.use(prefer=["torch"]):
    ...     q, _ = rope(torch.tensor([0]), torch.ones(1, 2), None, 2, torch.tensor([[0.0, 1.0]]))
    >>> q.tolist()
    [[-1.0, 1.0]]
    """

    def __init__(self) -> None:
        self._catalog = Catalog(on_change=self._forget)
        self._operators: dict[tuple[str, str | None], Operator] = {}
        self._library_ops: dict[str, LibraryOp] = {}
        self._scope = contextvars.ContextVar("opreg.use", default=Scope())  # noqa: B039, the shared root
        self._settings: Settings | None = None
        self._reading = threading.Lock()
        self._served: dict[tuple[str | None, ...], Explanation] = {}

    def get(
        self,
        op: str,
        *,
        backend: str | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | str | None = None,
    ) -> Operator:
        """Return the operator, which picks a backend from each call's tensors.

        backend: use this one or raise NoBackendError, whatever the config says
        device, dtype: raise NoBackendError now if nothing serves these
        """
        operator = self._operators.get((op, backend))
        if operator is None:
            spec = self._catalog.spec(op)
            if backend is not None:
                self._catalog.check_backend(backend, REFERENCE)
            operator = self._operators.setdefault((op, backend), Operator.of(self, spec, backend))
        if device is not None or dtype is not None:
            self._demand(operator, device, dtype)
        return operator

    def configure(self, path_or_name: str | os.PathLike[str] | None = None) -> None:
        """Load a config file, or a ready one by name; None goes back to `OPREG_CONFIG`, if that is set.

        The environment and the tuned profile are read anew. After an error the old config stays in force.
        """
        settings = Settings(path_or_name, self._catalog.names())
        with self._reading:
            self._settings = settings
        self._forget()

    @contextmanager
    def use(self, **keys: Any) -> Iterator[None]:
        """Override config keys for this thread or task, in operators fetched earlier too."""
        overrides = schema.parse(schema.Config, keys, "registry.use", self._catalog.names())
        token = self._scope.set(self._scope.get().inner(overrides))
        try:
            yield
        finally:
            self._scope.reset(token)

    def report(self) -> Report:
        """Which backends have served each operator, device and dtype so far, and who lost to them."""
        return Report(self._served.values())

    def warmup(self, calls: Iterable[tuple[str, Mapping[str, Any]]]) -> Report:
        """Build, side by side, all that these calls need. Each is an operator's name and its arguments.

        The calls run on copies, so the examples stay as they are.
        """

        def warm(call: tuple[str, Mapping[str, Any]]) -> Explanation:
            operator, spec = self.get(call[0]), self._catalog.spec(call[0])
            arguments = spec.bind(**call[1])
            with torch.no_grad():
                operator(**verification.scratch_copy(spec, verification.compacted(spec, arguments)))
            return operator.explain(**arguments)

        return Report(machine.side_by_side(warm, calls))

    def declare(self, spec: OpSpec) -> None:
        """Add an operator."""
        self._catalog.add_spec(spec)
        self._library_ops[spec.name] = LibraryOp(spec, partial(self.get, spec.name), self._library_ops)
        for backend in (None, REFERENCE):  # made now, since torch.compile cannot trace their making
            self._operators[spec.name, backend] = Operator.of(self, spec, backend)

    def add_backend(
        self,
        name: str,
        *,
        rank: int = DEFAULT_RANK,
        unavailable: Callable[[torch.device], str | None] | None = None,
        version: Callable[[], str] | None = None,
    ) -> None:
        """Say more of a backend than its name. `implement` works without this.

        rank: its place in the built-in order, lowest first; 50 is after the fast built-in ones
        unavailable: what the machine lacks for it to run on a device, and how to get it; or None
        version: what it is built on, for `opreg info` and tuned profiles
        """
        backend = self._catalog.backend(name)
        backend.rank, backend.unavailable, backend.version = rank, unavailable, version
        self._forget()

    def implement(
        self,
        op: str,
        *,
        backend: str,
        devices: Collection[str] | None = None,
        dtypes: Collection[torch.dtype] = FLOATS,
        features: Collection[str] = (),
        graph_safe: bool = False,
        same_bits: bool = False,
        declines: Callable[[Call], str | None] | None = None,
        prepare: Callable[[Call], Any] | None = None,
        rechecks: bool = False,
    ) -> Callable[[_Function], _Function]:
        """Register the decorated function. It never gets an option that its signature lacks.

        devices: device types; None for all
        features: the unusual input that it reads rightly: "strided", "float8_cache", "value_size"
        graph_safe: it may be captured in a CUDA graph and replayed on changed contents
        same_bits: it gives the reference's very bits wherever the operator defines them
        declines: returns a reason for not serving a call, or None
        prepare: runs once for each kind of call, to import, build and plan. The function receives its
            result as an extra first argument. If it raises, the backend is reported and skipped
        rechecks: the function returns NotImplemented, having written nothing, when its tensors differ in
            shape, strides, dtype or device from its first call's. That spares the registry the comparison
        """
        spec = self._catalog.spec(op)

        def register(function: _Function) -> _Function:
            claims = (devices, dtypes, features, graph_safe, same_bits, declines, prepare, rechecks)
            self._catalog.add_implementation(Implementation(spec, backend, function, *claims))
            return function

        return register

    def _policy(self) -> Policy:
        names = self._catalog.names()
        with self._reading:
            # Not before the first call, so that the config may name a script's own backend.
            if self._settings is None:
                self._settings = Settings(None, names)
            return self._settings.policy(self._scope.get())

    def _forget(self) -> None:
        for operator in list(self._operators.values()):
            operator._memory = Memory()

    def _demand(self, operator: Operator, device: torch.device | str | None, dtype: torch.dtype | str | None) -> None:
        if device is not None and not is_device(str(device)):
            raise InvalidInputError(unknown("device", device, map(str, machine.devices())))
        devices = machine.devices() if device is None else [torch.device(device)]
        if absent := machine.missing_device(devices[0]):
            raise NoBackendError(absent)
        try:
            dtypes = FLOATS if dtype is None else [parse_dtype(dtype)]
        except ValueError as error:
            raise NoBackendError(str(error)) from None
        whys = [operator._selector.explain_any(self._policy().on(d), d, t) for d in devices for t in dtypes]
        if not any(why.backend for why in whys):
            raise NoBackendError(str(whys[-1]))


registry = Registry()
for _spec in ops.specs():
    registry.declare(_spec)
