"""The eager call path: a function of the operator's own signature, from remembered metadata to the kernel.

It is generated, as a dataclass's `__init__` is, because binding `*args` and looping over them would cost more than
a launch. Only parameter names, which are identifiers, enter the source. It looks in three places in turn:

1. the dispatch entry of an earlier call with the very same metadata;
2. a `GuardedEntry`: the entry of a call that differed only in sizes on which no check or choice depended;
3. the dispatcher, which checks and chooses anew.

The keys hold all that checks and selection can see, so a remembered entry is never a wrong one.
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
from opreg.runtime.tensors import metadata

# Options and sizes vary without end. What is forgotten only has to be found again.
MOST_KEYS, MOST_GUARDS, MOST_SIZES = 1024, 64, 4096

Run = Callable[..., Any]


@dataclass(frozen=True, slots=True)
class Entry:
    """How a call runs. `written` picks the tensors that it changes out of its arguments."""

    run: Run
    written: Callable[[tuple[Any, ...]], Any] | None = None


@dataclass(frozen=True, slots=True)
class GuardedEntry:
    """What was decided for one call, and holds for all whose sizes pass `guard`.

    If code that needs plain sizes had a say, `confirm` asks it again, and returns the entry or None.
    """

    guard: Guard
    entry: Entry
    confirm: Callable[[Arguments], Entry | None] | None = None


@dataclass(slots=True)
class Entries:
    """Those of the calls that differ only in their sizes."""

    exact: dict[bytes, Entry] = field(default_factory=dict)
    guarded: tuple[GuardedEntry, ...] = ()  # the latest to serve comes first

    def guess(self, sizes: bytes) -> Entry | None:
        """The quick part of `find`."""
        for candidate in self.guarded:
            if candidate.confirm is None and candidate.guard.shortcut(sizes):
                return self.keep(sizes, candidate.entry)
        return None

    def find(self, sizes: bytes, arguments: Arguments) -> Entry | None:
        for candidate in (guarded := self.guarded):
            if candidate.guard.passes(sizes):
                entry = candidate.confirm(arguments) if candidate.confirm else candidate.entry
                if entry is not None:
                    self.guarded = (candidate, *(other for other in guarded if other is not candidate))
                    return self.keep(sizes, entry)
        return None

    def keep(self, sizes: bytes, entry: Entry) -> Entry:
        if len(self.exact) >= MOST_SIZES:
            self.exact = {}
        self.exact[sizes] = entry
        return entry

    def add(self, candidate: GuardedEntry) -> None:
        self.guarded = (candidate, *self.guarded[: MOST_GUARDS - 1])


class EntriesByKey(dict[Hashable, Entries]):
    def __missing__(self, key: Hashable) -> Entries:
        return self.setdefault(key, Entries())  # unlike a defaultdict, this gives two threads the same one


@dataclass(slots=True)
class Memory:
    """An operator's dispatch entries. To forget them, `by_key` is replaced, so a call in flight cannot revive one."""

    by_key: EntriesByKey = field(default_factory=EntriesByKey)

    def forget(self) -> None:
        self.by_key = EntriesByKey()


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


class Dispatcher(Protocol):
    @property
    def memory(self) -> Memory: ...
    def through_torch(self, arguments: Arguments) -> Any: ...
    def dispatch(self, arguments: Arguments, entries: Entries, sizes: bytes) -> Entry: ...


_SOURCE = """
def __call__(_self, {parameters}):
    if _is_compiling():
        return _through_torch({by_name})
    if _marks.words[0] or _marks.words[1]:
        _marks.report_seen()
    try:
        _key, _sizes = _metadata.read({writable}, {read})
        _entries = _memory.by_key[_key, _scope(), _forward_ad._current_level, {options}]
    except _Exception:  # arguments too odd to be remembered, and most likely wrong
        _entries, _sizes = _Entries(), b""
    _entry = _entries.exact.get(_sizes)
    if _entry is None:
        _entry = _entries.guess(_sizes) or _find({by_name}, _entries, _sizes)
    _result = _entry.run({forwarded})
    if _entry.written is not None:
        _metadata.bump(_entry.written({names}))
    return _result
"""


def _first_run(run: Run, /, *arguments: Any, **keywords: Any) -> Any:
    """A kernel's first run may compile or initialise things too, under locks that a forked child would inherit."""
    with delaying_forks():
        return run(*arguments, **keywords)


def generate(spec: OpSpec, dispatcher: Dispatcher, scope: Callable[[], Hashable]) -> Run:
    """The method `__call__`. It does not use its `self`."""
    parameters, layout = list(spec.signature.parameters.values()), Layout.of(spec)
    names = [parameter.name for parameter in parameters]
    # 1, 1.0 and True are equal, but not equally valid.
    options = [f"_type({name})" for name in names if name not in layout.names]
    options += [name for name in names if name not in layout.names and name not in spec.bundles]

    def find(arguments: Arguments, entries: Entries, sizes: bytes) -> Entry:
        if entry := entries.find(sizes, arguments):
            return entry
        entry = dispatcher.dispatch(arguments, entries, sizes)
        return Entry(partial(_first_run, entry.run), entry.written)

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
        "_through_torch": dispatcher.through_torch,
        "_metadata": metadata,
        "_marks": marks,
        "_memory": dispatcher.memory,
        "_scope": scope,
        "_forward_ad": forward_ad,
        "_find": find,
        "_Entries": Entries,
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
