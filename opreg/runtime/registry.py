"""The registry: opreg's front door."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypedDict, TypeVar, Unpack

import torch

from opreg import ops
from opreg.config import schema
from opreg.core import machine
from opreg.core.call import Call
from opreg.core.dtypes import EVERY_DTYPE, parse_dtype
from opreg.core.errors import InvalidInputError, NoBackendError, unknown
from opreg.core.spec import OpSpec, check_declaration
from opreg.runtime.backends.implementation import DEFAULT_RANK, REFERENCE, Backend, Implementation
from opreg.runtime.backends.selection import Explanation, Report, Selector
from opreg.runtime.dispatch import verification
from opreg.runtime.dispatch.state import state
from opreg.runtime.operator import Declaration, Operator, declarations

_Function = TypeVar("_Function", bound=Callable[..., Any])


class ConfigKeys(TypedDict, total=False):
    """What `registry.use` takes: the keys of a config file."""

    prefer: Sequence[str]
    disable: Sequence[str]
    strict: bool
    verify: bool
    check_indices: bool
    graph_safe: bool
    rules: Sequence[Mapping[str, Any]]
    profile: str | os.PathLike[str] | None


class Registry:
    """Knows the operators and their implementations, and picks one for each call.

    >>> from opreg import registry
    >>> rope = registry.get("rope")
    >>> with registry.use(prefer=["torch"]):
    ...     q, _ = rope(torch.tensor([0]), torch.ones(1, 2), None, 2, torch.tensor([[0.0, 1.0]]))
    >>> q.tolist()
    [[-1.0, 1.0]]
    """

    def __init__(self) -> None:
        self._operators: dict[tuple[str, str | None, str | None], Operator] = {}
        for spec in ops.specs():
            self._declare(spec, built_in=True)

    def get(
        self,
        op: str,
        *,
        backend: str | None = None,
        variant: str | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | str | None = None,
    ) -> Operator:
        """Return the operator, which picks a backend from each call's tensors.

        Args:
            backend, variant: Use this backend, or this kernel of it, or raise NoBackendError, whatever the config says.
            device, dtype: Raise NoBackendError now if nothing serves these.
        """
        if not torch.compiler.is_dynamo_compiling():
            state.editor.discover()  # an installed plugin may shadow a built-in name
        operator = self._operators.get((op, backend, variant))
        if operator is None:
            operator = declarations[state.catalog.spec(op)].operator(backend, variant)
            self._operators[op, backend, variant] = operator
        if device is not None or dtype is not None:
            _demand(state.selector(state.catalog.spec(op), backend, variant), device, dtype)
        return operator

    def configure(self, path_or_name: str | os.PathLike[str] | None = None) -> None:
        """Load a config file, or a ready one by name; None goes back to `OPREG_CONFIG`, if that is set.

        The environment and the tuned profile are read anew. After an error the old config stays in force.
        """
        state.configure(path_or_name)

    @contextmanager
    def use(self, **keys: Unpack[ConfigKeys]) -> Iterator[None]:
        """Override config keys for this thread or task, in operators fetched earlier too."""
        overrides = schema.parse(schema.Config, keys, "registry.use", state.catalog.names())
        token = state.scope.set(state.scope.get().inner(overrides))
        try:
            yield
        finally:
            state.scope.reset(token)

    def report(self) -> Report:
        """Which backends have served each operator, device and dtype so far, and who lost to them."""
        return Report(state.served.values())

    def warmup(self, calls: Iterable[tuple[str, Mapping[str, Any]]]) -> Report:
        """Build, side by side, all that these calls need. Each is an operator's name and its arguments.

        The calls run on copies, so the examples stay as they are.
        """

        def warm(call: tuple[str, Mapping[str, Any]]) -> Explanation:
            operator, spec = self.get(call[0]), state.catalog.spec(call[0])
            arguments = spec.bind(**call[1])
            with torch.no_grad():
                operator(**verification.scratch_copy(spec, verification.compacted(spec, arguments)))
            return operator.explain(**arguments)

        return Report(machine.side_by_side(warm, calls))

    def declare(self, spec: OpSpec) -> None:
        """Add an operator. One with a built-in operator's name takes its place in `get`, with a warning."""
        self._declare(spec, built_in=False)

    def add_backend(
        self,
        name: str,
        *,
        rank: int = DEFAULT_RANK,
        unavailable: Callable[[torch.device], str | None] | None = None,
        version: Callable[[], str] | None = None,
    ) -> None:
        """Say more of a backend than its name. `implement` works without this.

        Args:
            rank: Its place in the built-in order, lowest first; 50 is after the fast built-in ones.
            unavailable: What the machine lacks for it to run on a device, and how to get it; or None.
            version: What it is built on, for `opreg info` and tuned profiles.
        """
        state.editor.add_backend(Backend(name, rank, unavailable, version))

    def implement(
        self,
        op: str,
        *,
        backend: str,
        variant: str | None = None,
        devices: Collection[str] | None = None,
        dtypes: Collection[torch.dtype] = EVERY_DTYPE,
        features: Collection[str] = (),
        graph_safe: bool = False,
        same_bits: bool = False,
        declines: Callable[[Call], str | None] | None = None,
        prepare: Callable[[Call], Any] | None = None,
        symbolic: bool = False,
        marks_skips: bool = False,
    ) -> Callable[[_Function], _Function]:
        """Register the decorated function. It never gets an option that its signature lacks.

        Args:
            variant: A name, if the backend has several kernels for the operator. The first registered is asked first.
            devices, dtypes: By default, all but the spec's `opt_in_dtypes`.
            features: The unusual input that it reads rightly: "strided", "float8_cache", "value_size".
            graph_safe: It may be captured in a CUDA graph and replayed on changed contents.
            same_bits: It gives the reference's very bits wherever the operator defines them.
            declines: Returns a reason for not serving a call, or None.
            prepare: Runs once for each shape of call, to import, build and plan. The function receives its result as an
                extra first argument. If it raises, this implementation is reported and skipped.
            symbolic: `declines` and `prepare` get sizes that compute like ints and note each comparison. Their results
                are reused for all sizes that compare alike, so a new token count costs nothing. `int(size)` ties the
                results to that value; keep no size in any other form.
            marks_skips: It sets `kit.skip_mark` when it loses a write. Otherwise opreg checks, in a few launches.
        """
        spec = state.editor.spec_to_implement(op, backend)

        def register(function: _Function) -> _Function:
            implementation = Implementation(
                spec,
                backend,
                function,
                variant=variant,
                devices=devices,
                dtypes=dtypes,
                features=features,
                graph_safe=graph_safe,
                same_bits=same_bits,
                declines=declines,
                prepare=prepare,
                symbolic=symbolic,
                marks_skips=marks_skips,
            )
            state.editor.add_implementation(implementation)
            return function

        return register

    def _declare(self, spec: OpSpec, built_in: bool) -> None:
        check_declaration(spec)
        state.editor.add_spec(spec, built_in=built_in)
        declaration = Declaration(spec)
        others = {key: operator for key, operator in self._operators.items() if key[0] != spec.name}
        self._operators = others | {(spec.name, name, None): declaration.operator(name) for name in (None, REFERENCE)}


def _demand(selector: Selector, device: torch.device | str | None, dtype: torch.dtype | str | None) -> None:
    if device is not None and not machine.is_device(str(device)):
        raise InvalidInputError(unknown("device", device, map(str, machine.devices())))
    devices = machine.devices() if device is None else [torch.device(device)]
    if missing := machine.missing_device(devices[0]):
        raise NoBackendError(missing)
    try:
        dtypes = selector.spec.dtypes if dtype is None else [parse_dtype(dtype, selector.spec.dtypes)]
    except ValueError as error:
        raise NoBackendError(str(error)) from None
    whys = [selector.explain_any(state.policy().on(place), place, each) for place in devices for each in dtypes]
    if not any(why.backend for why in whys):
        raise NoBackendError(str(whys[-1]))
