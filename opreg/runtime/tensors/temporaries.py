"""Running a call through temporaries, for arguments that a kernel cannot be given as they are.

Every way of calling gives one answer for overlapping arguments: all inputs are read before anything is written,
then the caches are written, and then the other results are stored, each in the order of the arguments.
"""

from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch import Tensor

from opreg.core import validation
from opreg.core.call import Call, TensorInfo, as_tuple, map_tensors
from opreg.core.errors import InvalidInputError
from opreg.core.spec import INPLACE, OUT, Arguments, OpSpec, is_typed_by_out
from opreg.runtime.tensors.overlap import are_disjoint


def through_temporaries(
    spec: OpSpec, arguments: Arguments, in_place: Collection[str], run: Callable[[Arguments], Any]
) -> Any:
    """`run` a call that changes only the arguments `in_place`, then copy its results to the other written ones."""
    copied = [name for name in spec.writes if name not in in_place and arguments[name] is not None]
    given = without_destinations(spec, arguments) | {name: arguments[name].clone() for name in copied}
    returned = run(given)
    results, destinations = list(as_tuple(returned)), spec.destinations(arguments)
    for number, name in enumerate(spec.results[: len(results)]):  # torch 2.9 compiles every `zip` as a strict one
        result = results[number]
        if name in destinations and (arguments[name].shape != result.shape or arguments[name].dtype != result.dtype):
            raise InvalidInputError(f"{spec.name}: {name} must have the shape and the dtype of the result")
    for name in copied:
        arguments[name].copy_(given[name])
    for number, name in enumerate(spec.results):
        if name in destinations:
            results[number] = arguments[name].copy_(results[number])
    return tuple(results) if isinstance(returned, tuple) else results[0] if results else None


def check_destinations(spec: OpSpec, arguments: Arguments) -> None:
    """Refuse before anything is written what `through_temporaries` could not copy a result to."""
    for name in (*spec.writes, *spec.destinations(arguments)):
        if name in spec.caches or not isinstance(tensor := arguments[name], Tensor):
            continue
        base = tensor if tensor._base is None else tensor._base
        is_leaf = base.is_leaf and base.requires_grad and torch.is_grad_enabled()
        with validation.naming(spec.name):
            validation.need_writable(name, TensorInfo.of(tensor))
            validation.need(not is_leaf, name, "a leaf that requires a gradient", "writable: clone it first")
            validation.need(not is_frozen(tensor), name, "an inference tensor", "writable: clone it first")


def is_frozen(tensor: Tensor) -> bool:
    """Whether it was made under inference mode, which has ended since."""
    return tensor.is_inference() and not torch.is_inference_mode_enabled()


def without_destinations(spec: OpSpec, arguments: Arguments) -> Arguments:
    """The call that returns new tensors. An `out` that must be given, or that sets the dtype, is replaced."""
    if is_typed_by_out(spec, arguments):
        return arguments | switched_off(spec) | {OUT: arguments[OUT].new_empty(arguments[OUT].shape)}
    required = [OUT] if OUT in arguments and OUT not in spec.writes and OUT not in switched_off(spec) else []
    return with_copies(arguments, required) | switched_off(spec)


def switched_off(spec: OpSpec) -> Arguments:
    """The values of `out` and `inplace` with which results are new tensors."""
    off: Arguments = {INPLACE: False} if INPLACE in spec.annotations else {}
    return off | ({OUT: None} if spec.defaults.get(OUT, ...) is None and OUT not in spec.writes else {})


def with_copies(arguments: Arguments, names: Collection[str]) -> Arguments:
    return arguments | map_tensors(lambda tensor: tensor.clone(), {name: arguments[name] for name in names})


def is_lazy(tensor: Tensor) -> bool:
    """Whether its memory holds other values than it stands for, as that of `x.conj().imag` does."""
    return tensor.is_neg() or tensor.is_conj() or tensor._is_zerotensor()


def overlaps(spec: OpSpec, call: Call, neighbours: Iterable[tuple[str, str, int]]) -> list[set[str]]:
    """The pairs of arguments that may share an element which the call writes, other than as the spec allows.

    neighbours: two names, and by how many bytes the second begins after the first
    """
    written = spec.written(call)
    return [
        {first, second}
        for first, second, distance in neighbours
        if (first in written or second in written)
        and not (
            {first, second} == set(spec.may_alias) and _coincide(call.tensors[first], call.tensors[second], distance)
        )
        and not are_disjoint(call.tensors[first], call.tensors[second], distance)
    ]


def _coincide(first: TensorInfo, second: TensorInfo, distance: int) -> bool:
    return distance == 0 and first.strides == second.strides
