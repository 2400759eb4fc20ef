"""A call without its data: all that input checks and the choice of a backend may depend on."""

import dataclasses
import math
import typing
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, Literal

import torch
from torch import Tensor

from opreg.core.dtypes import dtype_name

Phase = Literal["decode", "prefill"]
LONGEST_DECODE = 16  # new tokens of a sequence, so that verifying draft tokens counts as a decode


@dataclass(frozen=True)
class TensorInfo:
    """A tensor's metadata, under the names that torch gives it."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: Tensor) -> "TensorInfo":
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def numel(self) -> int:
        return math.prod(self.shape)

    def stride(self, dim: int) -> int:
        return self.strides[dim]

    def is_contiguous(self) -> bool:
        return self.numel() == 0 or all(
            size == 1 or self.strides[dim] == math.prod(self.shape[dim + 1 :]) for dim, size in enumerate(self.shape)
        )

    def __repr__(self) -> str:
        return f"{dtype_name(self.dtype)} {list(self.shape)}"


@dataclass(frozen=True)
class Call:
    """A call's frozen metadata. Its arguments are attributes: `call.query.shape`, `call.soft_cap`."""

    device: torch.device
    dtype: torch.dtype
    arguments: Mapping[str, Any]
    capturing: bool = False  # whether a CUDA graph is being captured

    def __getattr__(self, name: str) -> Any:
        try:
            return vars(self)["arguments"][name]
        except KeyError:
            raise AttributeError(f"the call has no argument {name!r}") from None

    @cached_property
    def tensors(self) -> dict[str, TensorInfo]:
        return dict(named_tensors(self.arguments))

    def __str__(self) -> str:
        given = (f"{name}={value!r}" for name, value in self.arguments.items() if value is not None)
        return ", ".join(given)


@dataclass(frozen=True, eq=False)
class Bundle:
    """The base of a frozen dataclass of tensors and options that travels as one argument."""

    def members(self) -> dict[str, Any]:
        return {f.name: getattr(self, f.name) for f in dataclasses.fields(self) if f.init}

    @classmethod
    @cache
    def annotations(cls) -> dict[str, Any]:
        hints = typing.get_type_hints(cls)
        return {field.name: hints[field.name] for field in dataclasses.fields(cls) if field.init}

    @cached_property
    def key(self) -> tuple[Any, ...]:
        return type(self), *map(cache_key, self.members().values())


def cache_key(value: Any) -> Any:
    """A key that is equal for two arguments only if no check or choice can tell them apart."""
    if isinstance(value, Tensor):
        return type(value), value.shape, value.stride(), value.dtype, value.device, value.requires_grad
    if isinstance(value, Bundle):
        return value.key
    if isinstance(value, (list, tuple)):
        return tuple, *value, *map(type, value)
    return value, type(value)  # 1, 1.0 and True are equal, but not equally valid


def named_tensors(arguments: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """The tensors, or their stand-ins, among `arguments` and inside their bundles."""
    for name, value in arguments.items():
        if isinstance(value, (Tensor, TensorInfo)):
            yield name, value
        elif isinstance(value, Bundle):
            yield from ((f"{name}.{member}", tensor) for member, tensor in named_tensors(value.members()))


def map_tensors(function: Callable[[Tensor], Any], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """`arguments` with `function(tensor)` in place of each tensor."""

    def mapped(value: Any) -> Any:
        if isinstance(value, Tensor):
            return function(value)
        if isinstance(value, Bundle):
            return dataclasses.replace(value, **map_tensors(function, value.members()))
        return tuple(value) if isinstance(value, list) else value

    return {name: mapped(value) for name, value in arguments.items()}


def as_tuple(results: Any) -> tuple[Any, ...]:
    """What an operator returned, be it nothing, one result or several."""
    return () if results is None else tuple(results) if isinstance(results, (tuple, list)) else (results,)
