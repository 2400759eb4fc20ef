"""The declaration of an operator, from which selection, parity and tuning are derived."""

import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from opreg.core import validation
from opreg.core.call import Bundle, Call, TensorInfo, map_tensors
from opreg.core.dtypes import FLOAT8, FLOATS
from opreg.core.inputs import Inputs
from opreg.core.workload import Workload

Arguments = dict[str, Any]
Run = Callable[[str, Arguments], Any]

# Options with one meaning for all operators: the result named "out" goes to `out`; with `inplace`, each result
# goes to the argument of its name.
OUT, INPLACE = "out", "inplace"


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


@dataclass(frozen=True)
class Gradient:
    """An operator's backward pass.

    of: the arguments that have a gradient
    compute: takes the operator, a call's arguments, and its results' gradients by name; returns those of `of`
    is_linear: the values of `of` play no part, so they are not kept, and `compute` gets only their shapes
    """

    of: Sequence[str]
    compute: Callable[[Callable[..., Any], Arguments, Mapping[str, Tensor]], Sequence[Tensor | None]]
    is_linear: bool = False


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
    writes: the arguments that every call changes
    tolerance: how far a result or a written argument may lie from the reference's
    required: options that no implementation may leave out
    features: further kinds of input that an implementation must opt in to
    tokens: how many tokens a call has, for rules with bounds
    workload: the arguments with which a model calls it, for tuning and warm-up; None if it never would
    compact: an equivalent call without the parts of a huge written argument that it does not touch
    allocate: takes the arguments by name, and returns empty results; by default torch.compile runs `reference`
    apart: for torch.compile, has the same effect through calls `run(op, arguments)` that each write one cache
    gradient: the backward pass, for an operator without `writes`
    head_dims: given the arguments, the dimension of heads in each argument and result that has one
    bundles: the class of each argument that is a bundle
    """

    name: str
    reference: Callable[..., Any]
    _: KW_ONLY
    primary: str
    cases: Sequence[Case]
    validate: Callable[[Call], None] | None = None
    check_indices: Callable[..., None] | None = None
    results: Sequence[str] = ("out",)
    writes: Sequence[str] = ()
    tolerance: Callable[[Call, str], Tolerance] = two_roundings
    required: Sequence[str] = ()
    features: Mapping[str, Callable[[Call], bool]] = field(default_factory=dict)
    tokens: Callable[[Call], int] | None = None
    workload: Callable[[Inputs, Workload], Arguments | None] | None = None
    compact: Callable[[Arguments], Arguments] | None = None
    allocate: Callable[..., Any] | None = None
    apart: Callable[[Run, Arguments], None] | None = None
    gradient: Gradient | None = None
    head_dims: Callable[[Arguments], Mapping[str, int]] | None = None
    bundles: Mapping[str, type[Bundle]] = field(default_factory=dict)

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.reference)

    @cached_property
    def annotations(self) -> dict[str, Any]:
        hints = typing.get_type_hints(self.reference)
        return {name: self.bundles.get(name) or hints.get(name, object) for name in self.signature.parameters}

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

    def destinations(self, arguments: Mapping[str, Any]) -> list[str]:
        """The results that go to the arguments of their names."""
        named = self.results if arguments.get(INPLACE) else [name for name in self.results if name == OUT]
        return [name for name in named if arguments.get(name) is not None]

    def written(self, call: Call) -> list[str]:
        changed = [name for name in self.writes if call.arguments[name] is not None]
        return changed + self.destinations(call.arguments)

    def count_tokens(self, call: Call) -> int:
        return self.tokens(call) if self.tokens else next(iter(call.tensors[self.primary].shape), 1)
