"""Finding out which sizes a decision depends on, so that it need not be made again for each token count.

Input checks and the choice of a kernel run once, on a call whose sizes are `Size` objects. These compute like ints
and note every comparison. The notes become a guard: a later call that passes it would take the same branches,
and so gets the same verdict. Code that has not opted in is asked again instead, with plain ints.
"""

import operator
import re
import struct
from array import array
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, TypeVar

from opreg.core.call import Call

Answer = TypeVar("Answer")

_ARITHMETIC = {"add": "+", "sub": "-", "mul": "*", "floordiv": "//", "mod": "%", "and": "&", "or": "|"}
_COMPARISONS = {"eq": ("==", "!="), "ne": ("!=", "=="), "lt": ("<", ">="), "le": ("<=", ">")}
_COMPARISONS |= {"gt": (">", "<="), "ge": (">=", "<")}
_PINNING = ("truediv", "pow", "lshift", "rshift", "xor")
_GUARD = """
def passes(sizes):
    [{names}] = unpack(sizes)
    try:
        return {conditions}
    except ZeroDivisionError:
        return False
"""


@dataclass(frozen=True)
class Question:
    """What code that needs plain ints was asked, and what mattered of its answer."""

    ask: Callable[[Call], object]
    capturing: bool
    answer: object


@dataclass
class Trace:
    """All that has been learnt about one call's sizes. In the notes, size number `i` is `si`."""

    values: Sequence[int]
    notes: dict[str, frozenset[int]] = field(default_factory=dict)  # Python conditions, and the sizes in each
    pinned: set[int] = field(default_factory=set)  # the sizes that must keep their values
    questions: list[Question] = field(default_factory=list)
    is_open: bool = True

    def size(self, index: int) -> Any:
        """Typed `Any`, since it stands where an int is expected."""
        return Size(self, self.values[index], f"s{index}", frozenset([index]))

    def close(self) -> "Guard":
        self.is_open = False
        return Guard(self)


class Guard:
    """Tells whether other sizes, packed as int64s, meet all of a trace's notes.

    Those are up to a hundred, but most sizes never change in a process. So a `shortcut` compares the sizes that have
    stayed the same in one step, and evaluates only the notes on the rest. If it says no, `passes` may still say yes.
    """

    PATIENCE = 16  # calls that the shortcut misses before it is compiled anew

    def __init__(self, trace: Trace) -> None:
        self._values, self._notes = trace.values, trace.notes
        self._unchanged, self._misses = set(range(len(trace.values))), 0
        self._in_full = self._compile(trace.pinned)
        self.shortcut: Callable[[bytes], bool] = lambda sizes: False

    def passes(self, sizes: bytes) -> bool:
        if self.shortcut(sizes):
            return True
        if not self._in_full(sizes):
            return False
        numbers = array("q", sizes)
        self._unchanged = {index for index in self._unchanged if numbers[index] == self._values[index]}
        self._misses += 1
        if self._misses % self.PATIENCE == 0:
            self.shortcut = self._compile(self._unchanged)
        return True

    def _compile(self, fixed: set[int]) -> Callable[[bytes], bool]:
        """One `unpack` gives each run of `fixed` sizes as bytes, and each other size as an int.

        Only numbers and operators enter the source. The fixed sizes enter it as numbers, which Python folds.
        """
        formats, names, conditions = [], [], []
        for is_fixed, run in groupby(range(len(self._values)), key=fixed.__contains__):
            indices = list(run)
            formats.append(f"{8 * len(indices)}s" if is_fixed else "q" * len(indices))
            names += [f"run{indices[0]}"] if is_fixed else [f"s{index}" for index in indices]
            if is_fixed:
                conditions.append(f"{names[-1]} == {array('q', [self._values[i] for i in indices]).tobytes()!r}")

        def folded(size: re.Match[str]) -> str:
            return f"({self._values[int(size[1])]})" if int(size[1]) in fixed else size[0]

        conditions += [re.sub(r"\bs(\d+)", folded, note) for note, sizes in self._notes.items() if not sizes <= fixed]
        source = _GUARD.format(names=", ".join(names), conditions=" and ".join(dict.fromkeys(conditions)) or True)
        namespace: dict[str, Any] = {"unpack": struct.Struct("=" + "".join(formats)).unpack}
        exec(compile(source, "<opreg guard>", "exec"), namespace)
        passes: Callable[[bytes], bool] = namespace["passes"]
        return passes


class Size:
    """An int whose uses are noted. Turning it into a real int, a float, a hash or text pins its value."""

    __slots__ = ("_sizes", "_source", "_trace", "_value")

    def __init__(self, trace: Trace, value: int, source: str, sizes: frozenset[int]) -> None:
        self._trace, self._value, self._source, self._sizes = trace, value, source, sizes

    def _note(self, relation: str, other: "Size") -> None:
        trace, sizes = self._trace, self._sizes | other._sizes
        if not trace.is_open and not sizes <= trace.pinned:
            raise RuntimeError("a size from `declines` or `prepare` was kept for later calls; keep int(size) instead")
        if relation == "==" and self._source.isidentifier() and not other._sizes:
            trace.pinned |= sizes
        elif self._source != other._source:
            trace.notes[f"{self._source} {relation} {other._source}"] = sizes

    def _operand(self, other: object) -> "Size | None":
        if isinstance(other, int):
            return Size(self._trace, int(other), f"({int(other)})", frozenset())
        return other if isinstance(other, Size) else None

    def __index__(self) -> int:
        self._note("==", Size(self._trace, self._value, str(self._value), frozenset()))
        return self._value

    def __bool__(self) -> bool:
        return bool(operator.ne(self, 0))

    def __hash__(self) -> int:
        return hash(int(self))

    def __repr__(self) -> str:
        return repr(int(self))

    def __format__(self, style: str) -> str:
        return format(int(self), style)

    def __neg__(self) -> "Size":
        return Size(self._trace, -self._value, f"(-{self._source})", self._sizes)

    def __abs__(self) -> "Size":
        return Size(self._trace, abs(self._value), f"abs({self._source})", self._sizes)

    def __invert__(self) -> "Size":
        return Size(self._trace, ~self._value, f"(~{self._source})", self._sizes)

    def __round__(self, digits: int = 0) -> int:
        return round(int(self), digits)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return operator.floordiv(self, other), operator.mod(self, other)

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return operator.floordiv(other, self), operator.mod(other, self)

    def bit_length(self) -> int:
        return int(self).bit_length()


def _binary(name: str, reflected: bool) -> Callable[[Size, Any], Any]:
    compute = getattr(operator, f"__{name}__")

    def method(self: Size, given: Any) -> Any:
        other = self._operand(given)
        if other is None and not isinstance(given, float):
            return NotImplemented
        if other is None or name in _PINNING:
            plain = given if other is None else int(given)
            return compute(plain, int(self)) if reflected else compute(int(self), plain)
        left, right = (other, self) if reflected else (self, other)
        value = compute(left._value, right._value)
        if name in _COMPARISONS:
            left._note(_COMPARISONS[name][not value], right)
            return value
        if (name, left._source) in (("mul", "(1)"), ("add", "(0)")):  # as `math.prod` and `sum` begin
            return right
        source = f"({left._source} {_ARITHMETIC[name]} {right._source})"
        return Size(self._trace, value, source, left._sizes | right._sizes)

    return method


for _name in (*_ARITHMETIC, *_PINNING, *_COMPARISONS):
    setattr(Size, f"__{_name}__", _binary(_name, reflected=False))
    if _name not in _COMPARISONS:
        setattr(Size, f"__r{_name}__", _binary(_name, reflected=True))


@dataclass(frozen=True, kw_only=True)
class TracedCall(Call):
    """A call whose `arguments` hold `Size`s."""

    _trace: Trace
    _plain_arguments: Mapping[str, Any]


def plain(call: Call) -> Call:
    """The call with ints for sizes. What is done with it is not noted."""
    if isinstance(call, TracedCall):
        return Call(call.device, call.dtype, call._plain_arguments, call.capturing)
    return call


def ask(
    function: Callable[[Call], Answer], call: Call, symbolic: bool, gist: Callable[[Answer], object] = bool
) -> Answer:
    """`function(call)`. Unless it is `symbolic`, it gets ints, and later calls must get the same `gist`."""
    if symbolic or not isinstance(call, TracedCall):
        return function(call)
    answer = function(plain(call))
    call._trace.questions.append(Question(lambda later: gist(function(later)), call.capturing, gist(answer)))
    return answer
