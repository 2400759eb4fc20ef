"""The eager call path: a function of the operator's own signature, from a cached key to the kernel.

It is generated, as a dataclass's `__init__` is, because binding `*args` and looping over them would
cost more than a launch. Only parameter names, which are identifiers, enter the source. For a
signature `(x: Tensor, *, eps: float = 0.1)` it is:

    def __call__(_op, x, *, eps=0.1):
        if _is_compiling():
            return _op._through_torch({"x": x, "eps": eps})
        _memory = _op._memory
        try:
            _options = (_scope(), _type(x), x.requires_grad, eps, _type(eps),)
            _route = _memory.latest.get(_options)
        except _Exception:
            _options = _route = None
        try:
            _result = _NotImplemented if _route is None else _route.run(x, eps=eps)
        ...
        if _result is _NotImplemented:
            try:
                _key = (_options, x.shape, x.stride(), x.dtype, x.device,)
                _route = _memory.routes.get(_key)
            ...

The key holds all that checks and selection can see, so a remembered route is never a wrong one. Its
tensor half is the costly half, and is skipped when the latest route with these options can tell by
itself whether the tensors are still of its kind.
"""

import inspect
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from opreg.core.call import kind_of
from opreg.core.spec import OpSpec

MOST_ROUTES = 4096  # token counts vary without end; a forgotten route only has to be found again


@dataclass(frozen=True, slots=True)
class Route:
    """How calls of one kind run. `written` picks the tensors that they change out of their arguments."""

    run: Callable[..., Any]
    written: Callable[[tuple[Any, ...]], Any] | None
    rechecks: bool


@dataclass(slots=True)
class Memory:
    """An operator's routes. To forget them it is replaced, so a call in flight cannot revive one."""

    routes: dict[Hashable, Route] = field(default_factory=dict)
    latest: dict[Hashable, Route | None] = field(default_factory=dict)

    def keep(self, key: Hashable, route: Route) -> None:
        if len(self.routes) >= MOST_ROUTES:
            self.routes, self.latest = {}, {}
        self.routes[key] = route


_SOURCE = """
def __call__(_op, {parameters}):
    if _is_compiling():
        return _op._through_torch({by_name})
    _memory = _op._memory
    try:
        _options = (_scope(), {options},)
        _route = _memory.latest.get(_options)
    except _Exception:
        _options = _route = None
    try:
        _result = _NotImplemented if _route is None else _route.run({forwarded})
    except _Exception:  # a tensor may be too odd even to be compared, as one on `meta` is
        _op._spec.describe({by_name})
        raise
    if _result is _NotImplemented:
        try:
            _key = _options and (_options, {tensors})
            _route = _memory.routes.get(_key)
        except _Exception:
            _key = _route = None
        if _route is None:
            _route = _op._route({by_name})
            if _key:
                _memory.keep(_key, _route)
        _result = _route.run({forwarded})
        if _key:
            _memory.latest[_options] = _route if _route.rechecks else None
    if _route.written is not None:
        _bump(_route.written(({names},)))
    return _result
"""


def generate(spec: OpSpec, scope: Callable[[], Hashable]) -> Callable[..., Any]:
    parameters = list(spec.signature.parameters.values())
    options, tensors = [], []
    for name, annotation in spec.annotations.items():
        identity = f"_type({name}), {name}.requires_grad"
        layout = f"{name}.shape, {name}.stride(), {name}.dtype, {name}.device"
        if annotation is Tensor:
            options.append(identity)
            tensors.append(layout)
        elif annotation == Tensor | None:
            options.append(f"{name} is None or ({identity})")
            tensors.append(f"{name} is None or ({layout})")
        elif annotation in (bool, int, float):
            options.append(f"{name}, _type({name})")
        else:
            options.append(f"{name} is None or _kind_of({name})")

    bare = [p.replace(annotation=p.empty, default=p.empty) for p in parameters]
    source = _SOURCE.format(
        parameters=str(inspect.Signature(bare))[1:-1],
        options=", ".join(options),
        tensors=", ".join(tensors),
        forwarded=", ".join(f"{p.name}={p.name}" if p.kind == p.KEYWORD_ONLY else p.name for p in parameters),
        by_name="{" + ", ".join(f"{p.name!r}: {p.name}" for p in parameters) + "}",
        names=", ".join(p.name for p in parameters),
    )
    namespace: dict[str, Any] = {
        "_is_compiling": torch.compiler.is_dynamo_compiling,
        "_scope": scope,
        "_kind_of": kind_of,
        "_bump": torch.autograd.graph.increment_version,
        "_type": type,
        "_Exception": Exception,
        "_NotImplemented": NotImplemented,
    }
    exec(compile(source, f"<opreg {spec.name}>", "exec"), namespace)
    function: Callable[..., Any] = namespace["__call__"]
    optional = [p for p in parameters if p.default is not p.empty]
    function.__defaults__ = tuple(p.default for p in optional if p.kind != p.KEYWORD_ONLY)
    function.__kwdefaults__ = {p.name: p.default for p in optional if p.kind == p.KEYWORD_ONLY}
    function.__qualname__, function.__doc__ = spec.name, spec.reference.__doc__
    return function
