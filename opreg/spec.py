"""The declaration of an operator, from which selection, parity and tuning are derived."""

import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from types import MappingProxyType
from typing import Any

import torch

from opreg import validation
from opreg.call import Call, TensorInfo, map_tensors
from opreg.dtypes import FLOAT8, FLOATS
from opreg.inputs import Inputs
from opreg.workload import Workload

Arguments = dict[str, Any]


@dataclass(frozen=True)
class Tolerance:
    """An element may be off by `atol + rtol * scale`.

    `scale` is the largest magnitude in the element's row of the reference, or the reference's root
    mean square where that is larger. With `same_bits`, backends that claim equal bits are held to them.
    """

    rtol: float = 0.0
    atol: float = 0.0
    same_bits: bool = False


@dataclass(frozen=True)
class Case:
    """One column of the parity matrix. `make` returns the call's arguments by name."""

    name: str
    make: Callable[[Inputs], Arguments]
    _: KW_ONLY
    dtypes: Sequence[torch.dtype] = FLOATS
    large: bool = False  # needs a GPU's memory or speed
    bad_indices: bool = False  # must be refused where indices are checked, and be harmless elsewhere
    replay: bool = False  # like the first case, also run it on a side stream and from a CUDA graph


def two_roundings(call: Call, output: str) -> Tolerance:
    """Twice the dtype's machine epsilon; float32 also leaves room for the order of long sums."""
    return Tolerance(rtol=max(2 * torch.finfo(call.dtype).eps, 1e-5))


@dataclass(frozen=True, eq=False)
class OpSpec:
    """An operator. Its signature, annotations included, is that of `reference`.

    primary: the argument whose device and dtype choose the backend
    cases: the parity cases; the first is the plainest call and serves as the example
    validate: raises InvalidInputError for a call whose metadata is wrong
    check_indices: takes the arguments by name, and raises InvalidInputError for an index out of range
    results: names for the tensors that it returns
    writes: the arguments that a call changes
    tolerance: how far a result or a written argument may lie from the reference's
    required: options that no implementation may leave out
    features: further kinds of input that an implementation must opt in to
    tokens: how many tokens a call has, for rules with bounds
    workload: the arguments with which a model calls it, for tuning and warm-up; None if it never would
    compact: an equivalent call without the parts of a huge written argument that it does not touch
    """

    name: str
    reference: Callable[..., Any]
    _: KW_ONLY
    primary: str
    cases: Sequence[Case]
    validate: Callable[[Call], None] | None = None
    check_indices: Callable[..., None] | None = None
    results: Sequence[str] = ("out",)
    writes: Callable[[Call], Sequence[str]] = lambda call: ()
    tolerance: Callable[[Call, str], Tolerance] = two_roundings
    required: Sequence[str] = ()
    features: Mapping[str, Callable[[Call], bool]] = field(default_factory=dict)
    tokens: Callable[[Call], int] | None = None
    workload: Callable[[Inputs, Workload], Arguments | None] | None = None
    compact: Callable[[Arguments], Arguments] | None = None

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.reference)

    @cached_property
    def annotations(self) -> dict[str, Any]:
        hints = typing.get_type_hints(self.reference)
        return {name: hints.get(name, object) for name in self.signature.parameters}

    @cached_property
    def all_features(self) -> Mapping[str, Callable[[Call], bool]]:
        return {
            "strided": lambda call: not all(t.is_contiguous() for t in call.tensors.values()),
            "float8_cache": lambda call: any(t.dtype in FLOAT8 for t in call.tensors.values()),
            **self.features,
        }

    def bind(self, *args: Any, **kwargs: Any) -> Arguments:
        """All of a call's arguments by name, defaults included."""
        bound = self.signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return dict(bound.arguments)

    def describe(self, arguments: Arguments) -> Call:
        """Check bound `arguments` as far as their metadata allows, and return that metadata."""
        with validation.naming(self.name):
            validation.check_types(arguments, self.annotations)
            frozen = map_tensors(TensorInfo.of, arguments)
            call = Call(frozen[self.primary].device, frozen[self.primary].dtype, MappingProxyType(frozen))
            validation.check_tensors(call, self.primary)
            if self.validate:
                self.validate(call)
            validation.check_writable(call, self.written(call))
        return call

    def written(self, call: Call) -> list[str]:
        return [name for name in self.writes(call) if call.arguments[name] is not None]

    def count_tokens(self, call: Call) -> int:
        return self.tokens(call) if self.tokens else next(iter(call.tensors[self.primary].shape), 1)
