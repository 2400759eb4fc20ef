"""An implementation's allocations and launches, worked out once for each kind of call and then played back.

Calls of one kind differ only in where their tensors lie. Building a launch's arguments, and Triton's search
for the kernel that fits them, would otherwise take several times as long as the launch.
"""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import wraps
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from opreg import Call
from opreg.call import map_tensors, named_tensors
from opreg_triton import launch
from opreg_triton.launch import Target

Fill = Callable[[list[Tensor]], Any]


@dataclass(frozen=True)
class Recorder(Target):
    launches: list[tuple[str, int, dict[str, Any]]] = field(default_factory=list)

    def launch(self, kernel: str, programs: int, **arguments: Any) -> None:
        self.launches.append((kernel, programs, arguments))


class Script:
    """`function(target, **arguments)` runs once, on `meta` tensors. It may allocate and launch, but make no view."""

    def __init__(self, function: Callable[..., Any], call: Call) -> None:
        self._target = launch.prepare(call)
        arguments = map_tensors(_stand_in, call.arguments)
        given = dict(named_tensors(arguments))
        self._given = [name.partition(".")[::2] for name in given]
        self._stand_ins = list(given.values())
        recorder = Recorder(**vars(self._target))
        result = function(recorder, **arguments)
        self._launches = [_Launch(self._target, *each, self._filler) for each in recorder.launches]
        self._result = self._filler(result)
        self._allocated = [(new.shape, new.dtype) for new in self._stand_ins[len(given) :]]

    def play(self, arguments: Mapping[str, Any]) -> Any:
        tensors = [getattr(arguments[name], member) if member else arguments[name] for name, member in self._given]
        tensors += [torch.empty(shape, dtype=dtype, device=self._target.device) for shape, dtype in self._allocated]
        alignment = tuple([tensor.data_ptr() % 16 == 0 for tensor in tensors])
        for each in self._launches:
            each.play(tensors, alignment)
        return self._result(tensors)

    def _filler(self, value: Any) -> Fill:
        """Makes `value` anew from a call's tensors. A stand-in that was not given is one to allocate."""
        if isinstance(value, Tensor):
            if not any(value is known for known in self._stand_ins):
                assert value._base is None and value.is_contiguous(), "a script cannot repeat a view"
                self._stand_ins.append(value)
            return itemgetter(next(i for i, known in enumerate(self._stand_ins) if value is known))
        if not _holds_tensors(value):
            return lambda _: value
        holes = [(i, self._filler(item)) for i, item in enumerate(value) if _holds_tensors(item)]
        kind = type(value)

        def fill(tensors: list[Tensor]) -> Any:
            items = list(value)
            for i, filler in holes:
                items[i] = filler(tensors)
            return tuple.__new__(kind, items)

        return fill


class _Launch:
    def __init__(
        self, target: Target, kernel: str, programs: int, arguments: dict[str, Any], filler: Callable[[Any], Fill]
    ) -> None:
        self._target, self._kernel, self._programs = target, kernel, programs
        self._names, self._values = list(arguments), filler(tuple(arguments.values()))
        given = arguments | {"SM": target.sm}
        self._in_order = filler(tuple(given.get(name, default) for name, default in launch.defaults(kernel).items()))
        self._compiled: dict[tuple[bool, ...], Callable[..., None]] = {}  # Triton specialises on alignment

    def play(self, tensors: list[Tensor], alignment: tuple[bool, ...]) -> None:
        if run := self._compiled.get(alignment):
            with self._target.selected():
                run(*self._in_order(tensors))
            return
        arguments = dict(zip(self._names, self._values(tensors), strict=True))
        if compiled := self._target.launch(self._kernel, self._programs, **arguments):
            self._compiled[alignment] = compiled[self._programs, 1, 1]


def played(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function with the same signature, whose first argument is a Script of `function`."""
    names = list(inspect.signature(function).parameters)[1:]

    @wraps(function)
    def play(script: Script, *args: Any, **kwargs: Any) -> Any:
        return script.play(dict(zip(names, args, strict=False), **kwargs))

    return play


def _stand_in(tensor: Any) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.strides, dtype=tensor.dtype, device="meta")


def _holds_tensors(value: Any) -> bool:
    return isinstance(value, Tensor) or (isinstance(value, tuple) and any(map(_holds_tensors, value)))
