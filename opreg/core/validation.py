"""Input checks that hold for every operator, and the words in which all checks complain."""

import reprlib
import types
import typing
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal

import torch
from torch import Tensor

from opreg.core.call import Bundle, Call, TensorInfo, named_tensors
from opreg.core.dtypes import dtype_name
from opreg.core.errors import InvalidInputError

FEW = 64  # indices that Python compares sooner than torch starts a reduction
MOST_WOVEN = 2**18  # elements of a view whose offsets are listed to see whether one repeats
FLOAT32 = torch.finfo(torch.float32)


@contextmanager
def naming(op: str) -> Iterator[None]:
    """Begin each complaint with the operator's name."""
    try:
        yield
    except InvalidInputError as error:
        raise InvalidInputError(f"{op}: {error}") from None


def need(holds: object, name: str, came: object, needed: str, *sizes: object) -> None:
    """`sizes` fill the `{}` in `needed`. An f-string would pin a symbolic size even when nothing is wrong."""
    if not holds:
        raise InvalidInputError(f"{name} is {came}, but must be {needed.format(*sizes) if sizes else needed}")


def need_dtype(name: str, tensor: TensorInfo, *dtypes: torch.dtype) -> None:
    if tensor.dtype not in dtypes:
        need(False, name, tensor, " or ".join(dict.fromkeys(map(dtype_name, dtypes))))


def need_shape(name: str, tensor: TensorInfo, *shape: int | str) -> None:
    """`shape` has a number for each size that is fixed, and a name for each that is free."""
    fits = tensor.ndim == len(shape) and all(
        isinstance(wanted, str) or wanted == size for wanted, size in zip(shape, tensor.shape, strict=True)
    )
    if not fits:
        need(False, name, tensor, f"of shape [{', '.join(map(str, shape))}]")


def need_range(name: str, indices: Tensor, low: int | None, high: int, why: str) -> None:
    """Every index lies in `low..high`, ends included. This reads the tensor's values."""
    if indices.numel() == 0:
        return
    values = indices.flatten().tolist() if indices.numel() <= FEW else [int(end) for end in torch.aminmax(indices)]
    least, most = min(values), max(values)
    if most > high or (low is not None and least < low):
        allowed = f"at most {high}" if low is None else f"from {low} to {high}"
        raise InvalidInputError(f"{name} holds {most if most > high else least}, but must be {allowed}: {why}")


def is_plain(tensor: Tensor) -> bool:
    """Whether a kernel may read it: it is no fake, sharded or otherwise wrapped tensor."""
    return type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__


def check_types(arguments: Mapping[str, Any], annotations: Mapping[str, Any]) -> None:
    check_options(arguments, annotations)
    for name, tensor in named_tensors(arguments):
        need(is_plain(tensor), name, f"a {type(tensor).__name__}", "a plain tensor")
        need(tensor.layout == torch.strided and not tensor.is_nested, name, "sparse or nested", "dense")


def check_options(arguments: Mapping[str, Any], annotations: Mapping[str, Any], prefix: str = "") -> None:
    for name, value in arguments.items():
        if not _fits(value, annotations[name]):
            came = (
                f"{dtype_name(value.dtype)} {list(value.shape)}" if isinstance(value, Tensor) else reprlib.repr(value)
            )
            need(False, prefix + name, f"{came} ({type(value).__name__})", _in_words(annotations[name]))
        if isinstance(value, Bundle):
            check_options(value.members(), value.annotations(), f"{name}.")


def check_devices(call: Call, primary: str, anywhere: Sequence[str]) -> None:
    for name, tensor in call.tensors.items():
        if tensor.device != call.device and name.partition(".")[0] not in anywhere:
            need(False, name, f"on {tensor.device}", f"on {call.device}, like {primary}")


def need_writable(name: str, tensor: TensorInfo) -> None:
    if _repeats_an_element(tensor):
        kind = "an expanded view" if 0 in tensor.strides else "a view whose elements may share memory"
        need(False, name, kind, "writable: clone it first")


def _repeats_an_element(tensor: TensorInfo) -> bool:
    reach = 0
    for size, stride in sorted(zip(tensor.shape, tensor.strides, strict=True), key=lambda dim: dim[1]):
        if stride <= reach and size > 1:
            break
        reach += (size - 1) * stride
    else:
        return False
    # The dimensions do not nest, but may still weave past each other.
    if (count := int(tensor.numel())) == 0 or count > MOST_WOVEN:
        return count > 0
    offsets = {0}
    for size, stride in zip(map(int, tensor.shape), map(int, tensor.strides), strict=True):
        offsets = {offset + index * stride for offset in offsets for index in range(size)}
    return len(offsets) < count


def _fits(value: object, annotation: Any) -> bool:
    origin, options = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        return any(_fits(value, option) for option in options)
    if origin is Literal:
        return isinstance(value, type(options[0])) and value in options
    if origin is Sequence:
        return isinstance(value, (list, tuple)) and all(_fits(item, options[0]) for item in value)
    if annotation in (int, float):
        return isinstance(value, (int, annotation, torch.SymInt)) and not isinstance(value, bool)
    return annotation is Any or isinstance(value, origin or annotation)


def _in_words(annotation: Any) -> str:
    origin, options = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        return " or ".join(map(_in_words, options))
    if origin is Literal:
        return " or ".join(map(repr, options))
    if origin is Sequence:
        return f"a list of {options[0].__name__}s"
    return "None" if annotation is types.NoneType else f"of type {annotation.__name__}"
