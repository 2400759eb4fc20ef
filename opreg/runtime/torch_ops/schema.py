"""An operator's arguments as the flat list of tensors and scalars that `torch.library` takes."""

import functools
import operator
import types
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import takewhile
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from opreg.core.call import Bundle, as_tuple
from opreg.core.spec import OUT, Arguments, OpSpec
from opreg.runtime.tensors.temporaries import switched_off

_TYPES = {Tensor: "Tensor", bool: "bool", int: "SymInt", float: "float", str: "str", torch.dtype: "ScalarType"}


class Inexpressible(Exception):
    """Why an operator cannot be one of torch's."""


class Slot(NamedTuple):
    """An argument, a member of a bundle, or one of the types of either."""

    argument: str
    member: str | None
    type: str
    is_split: bool  # it may be a tensor or not, and has a slot for each
    is_token: bool = False  # of a bundle; see `PagedBatch`

    @property
    def is_tensor(self) -> bool:
        return self.type == "Tensor"

    @property
    def name(self) -> str:
        name = f"{self.argument}_{self.member}" if self.member else self.argument
        return f"{name}_number" if self.is_split and not self.is_tensor else name


_OUT_DTYPE = Slot(OUT, "dtype", "ScalarType", is_split=False)


class Schema:
    """`out` and `inplace` have no slots: results are always new. Where `out` sets their dtype, that has one.

    Recorded programs pass the slots by position, so a released slot keeps its place.
    """

    def __init__(self, spec: OpSpec) -> None:
        self._bundles = {name: hint for name, hint in spec.annotations.items() if _is_bundle(hint)}
        self._fixed, self._allocate = switched_off(spec), spec.allocate
        returned = typing.get_type_hints(spec.reference).get("return")
        if typing.get_origin(returned) is tuple and len(typing.get_args(returned)) > len(spec.results):
            raise Inexpressible("its spec must name each of its `results`")
        annotations = {name: hint for name, hint in spec.annotations.items() if name not in self._fixed}
        tokens = [Slot(name, "token", "Tensor", is_split=False, is_token=True) for name in self._bundles]
        slots = [*_slots(annotations), *([_OUT_DTYPE] if spec.out_sets_dtype else []), *tokens]
        self.slots = sorted(slots, key=lambda slot: slot.argument in spec.later_options)
        self._sets_dtype = spec.out_sets_dtype is not None
        # The last slots have defaults, so that a program exported before an option was added still runs.
        defaults = {slot: None if slot.is_token else spec.defaults[slot.argument] for slot in self.slots}

        def has_default(slot: Slot) -> bool:
            return defaults[slot] is None or defaults[slot] is False or slot.argument in spec.later_options

        last = list(takewhile(has_default, reversed(self.slots)))[::-1]
        self._defaults = [None if slot.is_tensor else defaults[slot] for slot in last]

    def declaration(self, writes: Sequence[str]) -> str:
        """Every slot is optional, so that the operator's own checks are the ones that complain."""
        alias = {name: f"(a{number}!)" for number, name in enumerate(writes)}
        slots = [f"{slot.type}{alias.get(slot.name, '')}? {slot.name}" for slot in self.slots]
        for number, default in enumerate(self._defaults, start=len(slots) - len(self._defaults)):
            slots[number] += f"={default!r}"
        return ", ".join(slots)

    def flatten(self, arguments: Arguments, token_of: Callable[[Bundle], Tensor | None] | None = None) -> list[Any]:
        values = []
        for slot in self.slots:
            value = arguments[slot.argument]
            if slot.is_token:
                value = token_of(value) if token_of else None
            elif slot.member and value is not None:
                value = getattr(value, slot.member)
            values.append(None if slot.is_split and isinstance(value, Tensor) != slot.is_tensor else value)
        return values

    def unflatten(self, values: Sequence[Any]) -> Arguments:
        """torch may leave out the last values that are defaults."""
        if missing := max(len(self.slots) - len(values), 0):
            values = [*values, *self._defaults[-missing:]]
        arguments: Arguments = {slot.argument: {} for slot in self.slots if slot.member}
        for slot, value in zip(self.slots, values, strict=False):
            home, name = (arguments[slot.argument], slot.member) if slot.member else (arguments, slot.argument)
            if home.get(name) is None:
                home[name] = value
        for name, kind in self._bundles.items():
            token = arguments[name].pop("token")
            bundle: Bundle = kind(**arguments[name])
            arguments[name] = bundle
            if token is not None:
                vars(bundle)["_token"] = [token]
        dtype = arguments[OUT]["dtype"] if self._sets_dtype else None
        arguments |= self._fixed
        if dtype is not None and self._allocate:
            usual = as_tuple(self._allocate(**arguments))[0]
            arguments[OUT] = torch.empty_like(usual, dtype=dtype)
        return arguments


def _is_bundle(hint: Any) -> bool:
    return isinstance(hint, type) and issubclass(hint, Bundle)


def _slots(annotations: Mapping[str, Any], bundle: str | None = None) -> Iterator[Slot]:
    for name, hint in annotations.items():
        if _is_bundle(hint):
            yield from _slots(hint.annotations(), name)
            continue
        is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
        options = [each for each in typing.get_args(hint) if each is not types.NoneType] if is_union else [hint]
        others = [each for each in options if each is not Tensor]
        kinds = [Tensor] * (Tensor in options) + ([functools.reduce(operator.or_, others)] if others else [])
        for kind in kinds:
            yield Slot(bundle or name, name if bundle else None, _type_name(kind), len(kinds) > 1)


def _type_name(hint: Any) -> str:
    origin, options = typing.get_origin(hint), typing.get_args(hint)
    element = type(options[0]) if origin is Literal else options[0] if origin is Sequence else hint
    if element not in _TYPES:
        raise Inexpressible(f"torch.library has no type for an argument annotated {element}")
    return _TYPES[element] + "[]" * (origin is Sequence)
