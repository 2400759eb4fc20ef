"""The declaration of an operator, from which selection, parity and tuning are derived."""

import inspect
import reprlib
import typing
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from types import MappingProxyType, NoneType
from typing import Any

import torch
from torch import Tensor

from opreg.core import tracing, validation
from opreg.core.call import Bundle, Call, Phase, TensorInfo, map_tensors
from opreg.core.dtypes import EVERY_DTYPE, FLOAT8, FLOATS
from opreg.core.errors import ConfigError, InvalidInputError, unknown
from opreg.core.inputs import Inputs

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
    Integers and bools get `atol` alone.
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
    dtypes: Sequence[torch.dtype] = EVERY_DTYPE  # of these, the case runs in those that the operator takes
    large: bool = False  # needs a GPU's memory or speed
    bad_indices: bool = False  # must be refused where indices are checked, and be harmless elsewhere
    replay: bool = False  # like the first case, also run it on a side stream and from a CUDA graph


@dataclass(frozen=True)
class Gradient:
    """An operator's backward pass.

    Attributes:
        of: The arguments that have a gradient.
        compute: Takes the operator, a call's arguments, and its results' gradients by name; returns those of `of`.
        is_linear: The values of `of` play no part, so they are not kept, and `compute` gets only their shapes.
        backward: The name of an operator for the backward pass, which backends implement like any other. `compute` gets
            it as a fourth argument.
        reuses: Options under which the operator returns all that `compute` calls it for, such as `return_lse=True`.
            Autograd then sets them in the forward call, and that call's results are given to `compute` again.
        twins: Arguments whose gradient is another's, by name. `compute` returns None for them, which spares a copy.
    """

    of: Sequence[str]
    compute: Callable[..., Sequence[Tensor | None]]
    is_linear: bool = False
    backward: str | None = None
    reuses: Mapping[str, object] | None = None
    twins: Mapping[str, str] = field(default_factory=dict)


def two_roundings(call: Call, output: str) -> Tolerance:
    """Twice the dtype's machine epsilon; float32 also leaves room for the order of long sums."""
    if not call.dtype.is_floating_point:
        return Tolerance(same_bits=True)
    return Tolerance(rtol=max(2 * torch.finfo(call.dtype).eps, 1e-5))


@dataclass(frozen=True, eq=False)
class OpSpec:
    """An operator. Its signature, annotations included, is that of `reference`.

    Attributes:
        primary: The argument whose device and dtype choose the backend.
        cases: The parity cases; the first is the plainest call and serves as the example.
        dtypes: Those that the primary argument may have.
        opt_in_dtypes: Those of `dtypes` that only an implementation which lists them gets.
        anywhere: The arguments that may lie on another device than the primary.
        validate: Raises InvalidInputError for a call whose metadata is wrong.
        check_indices: Takes the arguments by name, and raises InvalidInputError for an index out of range.
        skips: Takes the arguments by name, and returns a bool tensor that is true somewhere if the call loses a write.
            It must not wait for the device. Where indices are not checked, `opreg.check_writes` reports this.
        results: Names for the tensors that it returns.
        writes: The arguments that every call changes.
        caches: Those of `writes` whose shapes never change. torch.compile writes them in place; other arguments go
            through a temporary, so that their token count may vary.
        tolerance: How far a result or a written argument may lie from the reference's.
        decode: Takes a call, an output's name and its tensor, and returns the values to which `tolerance` applies.
        required: Options that no implementation may leave out.
        features: Further kinds of input that an implementation must opt in to.
        tokens: How many tokens a call has, for rules with bounds.
        phase: Whether a call is a "decode" or a "prefill", by its shapes and hints, for rules with a phase.
        workload: Takes the shapes of a model's layer, and returns the arguments with which that calls it, or None.
            Tuning and warm-up use it.
        compact: An equivalent call without the parts of a huge written argument that it does not touch.
        allocate: Takes the arguments by name, and returns empty results; by default torch.compile runs `reference`.
        out_sets_dtype: Given the arguments or their metadata, whether the result would have another dtype without
            `out`. This needs `allocate`.
        later_options: Options that came after the operator's release. They go last in `torch.ops.opreg.NAME`, behind
            what opreg adds there for `out` and for bundles, so that recorded programs still run.
        apart: Has the same effect through calls `run(op, arguments)` that each write one cache, and returns the
            results. It serves caches that overlap and, under torch.compile, those that are views of one tensor.
        caches_agree: Given the arguments, whether caches that overlap get the same values wherever they do.
        may_alias: Two arguments, one of them written, that every implementation takes as the very same view. Other
            overlaps go through temporaries.
        gradient: The backward pass, for an operator without `writes`.
        head_dims: Given the arguments, the dimension of heads in each argument and result that has one.
        bundles: The class of each argument that is a bundle.
        is_backward: It is another operator's backward pass, or likewise runs without the user naming it, so `strict`
            and `disable` only move backends to the end.
        symbolic: `validate`, `features`, `tokens` and `phase` may get symbolic sizes, as `Registry.implement` explains.
    """

    name: str
    reference: Callable[..., Any]
    _: KW_ONLY
    primary: str
    cases: Sequence[Case]
    dtypes: Sequence[torch.dtype] = FLOATS
    opt_in_dtypes: Sequence[torch.dtype] = ()
    anywhere: Sequence[str] = ()
    validate: Callable[[Call], None] | None = None
    check_indices: Callable[..., None] | None = None
    skips: Callable[..., Tensor] | None = None
    results: Sequence[str] = ("out",)
    writes: Sequence[str] = ()
    caches: Sequence[str] = ()
    tolerance: Callable[[Call, str], Tolerance] = two_roundings
    decode: Callable[[Call, str, Tensor], Tensor] | None = None
    required: Sequence[str] = ()
    features: Mapping[str, Callable[[Call], bool]] = field(default_factory=dict)
    tokens: Callable[[Call], int] | None = None
    phase: Callable[[Call], Phase] | None = None
    workload: Callable[[Inputs, Any], Arguments | None] | None = None
    compact: Callable[[Arguments], Arguments] | None = None
    allocate: Callable[..., Any] | None = None
    out_sets_dtype: Callable[[Mapping[str, Any]], bool] | None = None
    later_options: Sequence[str] = ()
    apart: Callable[[Run, Arguments], Any] | None = None
    caches_agree: Callable[[Arguments], bool] | None = None
    may_alias: Sequence[str] = ()
    gradient: Gradient | None = None
    head_dims: Callable[[Arguments], Mapping[str, int]] | None = None
    bundles: Mapping[str, type[Bundle]] = field(default_factory=dict)
    is_backward: bool = False
    symbolic: bool = False

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.reference)

    @cached_property
    def annotations(self) -> dict[str, Any]:
        hints = typing.get_type_hints(self.reference)
        return {name: self.bundles.get(name) or hints.get(name, object) for name in self.signature.parameters}

    @cached_property
    def defaults(self) -> dict[str, Any]:
        return {name: parameter.default for name, parameter in self.signature.parameters.items()}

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
        check_types(self, arguments)
        check_call(self, call := metadata_of(self, arguments))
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


def check_declaration(spec: OpSpec) -> None:
    for name, hint in typing.get_type_hints(OpSpec).items():
        if fault := _type_fault(getattr(spec, name), hint) if name != "_" else None:
            raise ConfigError(f"{spec.name}: {name} is {reprlib.repr(getattr(spec, name))}, but must be {fault}")
    parameters = list(spec.signature.parameters)
    for role, names, known in (
        ("primary", [spec.primary], parameters),
        ("written argument", spec.writes, parameters),
        ("cache", spec.caches, spec.writes),
        ("argument", [*spec.anywhere, *spec.may_alias, *spec.later_options], parameters),
    ):
        if strangers := [name for name in names if name not in known]:
            raise ConfigError(f"{spec.name}: {unknown(role, strangers[0], known)}")
    if not spec.dtypes:
        raise ConfigError(f"{spec.name}: dtypes must list one or more of torch's dtypes, such as torch.float32")
    if spec.out_sets_dtype and not (spec.allocate and OUT in parameters):
        raise ConfigError(f"{spec.name}: out_sets_dtype needs `allocate`, and an argument named {OUT}")
    if not spec.cases:
        raise ConfigError(f"{spec.name}: an operator needs at least one case")


def _type_fault(value: object, hint: Any) -> str | None:
    """What a field of a spec must be, unless `value` is that."""
    if NoneType in typing.get_args(hint):
        return None if value is None else _type_fault(value, typing.get_args(hint)[0])
    kind = typing.get_origin(hint) or hint
    if kind is Sequence:
        (element,) = typing.get_args(hint)
        fits = (
            isinstance(value, Collection)
            and type(value) is not str
            and all(isinstance(each, element) for each in value)
        )
        return None if fits else "a list of names" if element is str else f"a list of {element.__name__}s"
    wanted = {Callable: "a function", Mapping: "a dict"}.get(kind, f"a {kind.__name__}")
    return None if isinstance(value, kind) else wanted


def is_typed_by_out(spec: OpSpec, arguments: Mapping[str, Any]) -> bool:
    """Whether a result that is computed without `out`, and then copied there, would be rounded wrongly."""
    return spec.out_sets_dtype is not None and arguments[OUT] is not None and spec.out_sets_dtype(arguments)


def check_types(spec: OpSpec, arguments: Arguments) -> None:
    with validation.naming(spec.name):
        validation.check_types(arguments, spec.annotations)


def check_option_types(spec: OpSpec, arguments: Arguments) -> None:
    """For a traced call, whose tensors and sizes may be torch's stand-ins."""
    with validation.naming(spec.name):
        validation.check_options(arguments, spec.annotations)


def metadata_of(spec: OpSpec, arguments: Arguments, device: torch.device | None = None) -> Call:
    """With `device`, as if every tensor lay there."""
    frozen = map_tensors(
        TensorInfo.of if device is None else lambda x: replace(TensorInfo.of(x), device=device), arguments
    )
    return Call(frozen[spec.primary].device, frozen[spec.primary].dtype, MappingProxyType(frozen))


def check_values(spec: OpSpec, arguments: Arguments) -> None:
    """This reads the indices."""
    try:  # not `validation.naming`, which costs a microsecond of every call on the CPU
        if spec.check_indices:
            spec.check_indices(**arguments)
    except InvalidInputError as error:
        raise InvalidInputError(f"{spec.name}: {error}") from None


def check_call(spec: OpSpec, call: Call) -> None:
    with validation.naming(spec.name):
        validation.need_dtype(spec.primary, call.tensors[spec.primary], *spec.dtypes)
        validation.check_devices(call, spec.primary, spec.anywhere)
        if spec.validate:
            tracing.ask(spec.validate, call, spec.symbolic)
        for name in spec.written(call):
            validation.need_writable(name, call.tensors[name])
