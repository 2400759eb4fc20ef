"""The eager call path: a function of the operator's own signature, from remembered metadata to the kernel.

It is generated, as a dataclass's `__init__` is, because binding `*args` and looping over them would cost more than
a launch. Only parameter names, which are identifiers, enter the source. It looks in three places in turn:

1. the route of an earlier call with the very same metadata;
2. a `Precedent`: the route of a call that differed only in sizes on which no check or choice depended;
3. the router, which checks and chooses anew.

The keys hold all that checks and selection can see, so a remembered route is never a wrong one.
"""

import inspect
import typing
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, Protocol

import torch
from torch.autograd import forward_ad

from opreg.core.forks import delaying_forks
from opreg.core.marks import marks
from opreg.core.spec import OUT, Arguments, OpSpec
from opreg.core.tracing import Guard
from opreg.runtime import metadata

# Options and sizes vary without end. What is forgotten only has to be found again.
MOST_KINDS, MOST_PRECEDENTS, MOST_SIZES = 1024, 64, 4096

Run = Callable[..., Any]


@dataclass(frozen=True, slots=True)
class Route:
    """How a call runs. `written` picks the tensors that it changes out of its arguments."""

    run: Run
    written: Callable[[tuple[Any, ...]], Any] | None = None


@dataclass(frozen=True, slots=True)
class Precedent:
    """What was decided for one call, and holds for all whose sizes pass `guard`.

    If code that needs plain sizes had a say, `confirm` asks it again, and returns the route or None.
    """

    guard: Guard
    route: Route
    confirm: Callable[[Arguments], Route | None] | None = None


@dataclass(slots=True)
class Routes:
    """Those of the calls that differ only in their sizes."""

    exact: dict[bytes, Route] = field(default_factory=dict)
    precedents: tuple[Precedent, ...] = ()  # the latest to serve comes first

    def guess(self, sizes: bytes) -> Route | None:
        """The quick part of `find`."""
        for precedent in self.precedents:
            if precedent.confirm is None and precedent.guard.shortcut(sizes):
                return self.keep(sizes, precedent.route)
        return None

    def find(self, sizes: bytes, arguments: Arguments) -> Route | None:
        for precedent in (precedents := self.precedents):
            if precedent.guard.passes(sizes):
                route = precedent.confirm(arguments) if precedent.confirm else precedent.route
                if route is not None:
                    self.precedents = (precedent, *(other for other in precedents if other is not precedent))
                    return self.keep(sizes, route)
        return None

    def keep(self, sizes: bytes, route: Route) -> Route:
        if len(self.exact) >= MOST_SIZES:
            self.exact = {}
        self.exact[sizes] = route
        return route

    def add(self, precedent: Precedent) -> None:
        self.precedents = (precedent, *self.precedents[: MOST_PRECEDENTS - 1])


class Kinds(dict[Hashable, Routes]):
    def __missing__(self, kind: Hashable) -> Routes:
        return self.setdefault(kind, Routes())  # unlike a defaultdict, this gives two threads the same one


@dataclass(slots=True)
class Memory:
    """An operator's routes. To forget them, `kinds` is replaced, so a call in flight cannot revive one."""

    kinds: Kinds = field(default_factory=Kinds)

    def forget(self) -> None:
        self.kinds = Kinds()


@dataclass(frozen=True)
class Layout:
    """Which of an operator's arguments go to `metadata.read`, and in which order. The others are plain options."""

    names: Sequence[str]  # such as "query" and "batch.kv_lens"
    writable: int  # a bit for each name

    @classmethod
    def of(cls, spec: OpSpec) -> "Layout":
        names: list[str] = []
        for name, annotation in spec.annotations.items():
            if name in spec.bundles:
                names += [f"{name}.{member}" for member in spec.bundles[name].annotations()]
            elif annotation not in (bool, int, float, str) and typing.get_origin(annotation) is not Literal:
                names.append(name)
        written = {*spec.writes, *spec.results, OUT}
        return cls(names, sum(1 << index for index, name in enumerate(names) if name in written))

    def values(self, arguments: Arguments) -> list[Any]:
        paths = (name.partition(".") for name in self.names)
        return [getattr(arguments[name], member) if member else arguments[name] for name, _, member in paths]


class Router(Protocol):
    @property
    def memory(self) -> Memory: ...
    def through_torch(self, arguments: Arguments) -> Any: ...
    def route(self, arguments: Arguments, routes: Routes, sizes: bytes) -> Route: ...


_SOURCE = """
def __call__(_self, {parameters}):
    if _is_compiling():
        return _through_torch({by_name})
    if _marks.word[0]:
        _marks.report_seen()
    try:
        _kind, _sizes = _metadata.read({writable}, {read})
        _routes = _memory.kinds[_kind, _scope(), _forward_ad._current_level, {options}]
    except _Exception:  # arguments too odd to be remembered, and most likely wrong
        _routes, _sizes = _Routes(), b""
    _route = _routes.exact.get(_sizes)
    if _route is None:
        _route = _routes.guess(_sizes) or _find({by_name}, _routes, _sizes)
    _result = _route.run({forwarded})
    if _route.written is not None:
        _metadata.bump(_route.written({names}))
    return _result
"""


def _first_run(run: Run, /, *arguments: Any, **keywords: Any) -> Any:
    """A kernel's first run may compile or initialise things too, under locks that a forked child would inherit."""
    with delaying_forks():
        return run(*arguments, **keywords)


def generate(spec: OpSpec, router: Router, scope: Callable[[], Hashable]) -> Run:
    """The method `__call__`. It does not use its `self`."""
    parameters, layout = list(spec.signature.parameters.values()), Layout.of(spec)
    names = [parameter.name for parameter in parameters]
    # 1, 1.0 and True are equal, but not equally valid.
    options = [f"_type({name})" for name in names if name not in layout.names]
    options += [name for name in names if name not in layout.names and name not in spec.bundles]

    def find(arguments: Arguments, routes: Routes, sizes: bytes) -> Route:
        if route := routes.find(sizes, arguments):
            return route
        route = router.route(arguments, routes, sizes)
        return Route(partial(_first_run, route.run), route.written)

    bare = [p.replace(annotation=p.empty, default=p.empty) for p in parameters]
    source = _SOURCE.format(
        parameters=str(inspect.Signature(bare))[1:-1],
        writable=layout.writable,
        read=", ".join(layout.names),
        options=", ".join(options),
        forwarded=", ".join(f"{p.name}={p.name}" if p.kind == p.KEYWORD_ONLY else p.name for p in parameters),
        by_name="{" + ", ".join(f"{name!r}: {name}" for name in names) + "}",
        names=f"({', '.join(names)},)",
    )
    namespace: dict[str, Any] = {
        "_is_compiling": torch.compiler.is_dynamo_compiling,
        "_through_torch": router.through_torch,
        "_metadata": metadata,
        "_marks": marks,
        "_memory": router.memory,
        "_scope": scope,
        "_forward_ad": forward_ad,
        "_find": find,
        "_Routes": Routes,
        "_type": type,
        "_Exception": Exception,
    }
    exec(compile(source, f"<opreg {spec.name}>", "exec"), namespace)
    function: Run = namespace["__call__"]
    optional = [p for p in parameters if p.default is not p.empty]
    function.__defaults__ = tuple(p.default for p in optional if p.kind != p.KEYWORD_ONLY)
    function.__kwdefaults__ = {p.name: p.default for p in optional if p.kind == p.KEYWORD_ONLY}
    function.__annotations__ = dict(spec.reference.__annotations__)
    function.__qualname__, function.__doc__ = spec.name, spec.reference.__doc__
    return function
