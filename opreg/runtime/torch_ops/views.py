"""Compiling a write to views, such as `cache[0]` and `cache[1]`.

torch's compiler rebuilds a written view from its base and its offset in the whole storage. That misses the view if the
base has an offset too, as one layer of a pool does. So the compiler gets an operator that writes the bases, and that
operator makes the views as it runs, relative to them.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.auto_functionalize import get_base
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode

from opreg.core.definitions import LIBRARY, define

Kernel = Callable[..., Any]


def write_through_bases(op: Any, parameters: str, run: Kernel, fake: Kernel) -> None:
    """`parameters` are those of `op` with none marked as written, and `run` and `fake` are its kernels."""
    on_bases = define(
        f"{op._opname}_on_bases",
        f"Tensor(a!)[] bases, SymInt[] views, {parameters}",
        len(op._schema.returns),
        partial(_with_views, run),
        partial(_with_views, fake),
    )
    written = [place for place, argument in enumerate(op._schema.arguments) if argument.is_write]

    def functionalize(mode: FunctionalTensorMode, _: Any, types: Any, args: Sequence[Any], kwargs: Any) -> Any:
        tensors = {place: args[place] for place in written if place < len(args) and args[place] is not None}
        if all(_base(tensor) is tensor and not _is_recast(tensor) for tensor in tensors.values()):
            return mode.__torch_dispatch__(op, types, tuple(args), kwargs)
        others = [None if place in tensors else value for place, value in enumerate(args)]
        bases, views = _describe(tensors)
        with mode:
            given = [_opaque_copy(base) if _is_recast(base) else base for base in bases]
            results = on_bases(given, views, *others, **kwargs)
            for base, changed in zip(bases, given, strict=True):
                if changed is not base:
                    base.copy_(changed)
        return results

    torch.library.register_torch_dispatch(op, FunctionalTensorMode, functionalize, lib=LIBRARY)


def _base(tensor: Tensor) -> Tensor:
    base: Tensor | None = get_base(tensor)
    return tensor if base is None or base.dtype != tensor.dtype else base


def _is_recast(base: Tensor) -> bool:
    """Whether it is itself a view, as `cache.view(dtype)` is. Inductor would copy it, and misplace the copy."""
    return isinstance(base, FunctionalTensor) and not base.is_base_tensor()


def _copy_with_strides(tensor: Tensor) -> Tensor:
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)


_opaque_copy = define("copy_with_strides", "Tensor tensor", 1, _copy_with_strides, _copy_with_strides)


def _describe(tensors: dict[int, Tensor]) -> tuple[list[Tensor], list[int]]:
    """The distinct bases, and for each tensor: its place, its base's number, offset, dimensions, shape and strides."""
    bases = {id(base): base for base in map(_base, tensors.values())}
    views: list[Any] = []
    for place, tensor in tensors.items():
        base = _base(tensor)
        offset = tensor.storage_offset() - base.storage_offset()
        if not torch.compiler.is_exporting():  # the graph might work a symbol out from the offset in the whole storage
            offset = int(offset)
        views += place, list(bases).index(id(base)), offset, tensor.dim(), *tensor.shape, *tensor.stride()
    return list(bases.values()), views


def _with_views(kernel: Kernel, bases: list[Tensor], views: list[int], *others: Any) -> Any:
    args = list(others)
    numbers: Iterator[int] = iter(views)
    for place in numbers:
        base, offset, dims = bases[next(numbers)], next(numbers), next(numbers)
        shape, strides = list(islice(numbers, dims)), list(islice(numbers, dims))
        args += [None] * (place + 1 - len(args))  # torch leaves out the last arguments if they are the defaults
        args[place] = base.as_strided(shape, strides, base.storage_offset() + offset)
    return kernel(*args)
