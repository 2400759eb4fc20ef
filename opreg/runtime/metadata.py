"""Reading from a call's arguments all that checks and selection can see.

`read` and `bump` run in every eager call. `opreg.kit` replaces them with native twins once a compiler has built those.
"""

from array import array
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import combinations
from typing import Any

import torch
from torch import Tensor

from opreg.core.call import kind_of


def read_in_python(writable: int, *values: Any) -> tuple[Hashable, bytes]:
    """The call's kind, and its sizes as int64s. Bit `i` of `writable` says that some calls write `values[i]`.

    The sizes are each tensor's shape and strides and each int, in turn, and then the distance of each of `neighbours`.
    The kind is everything else: dtypes, devices, other values, and the modes and transforms that torch is in.
    """
    kind: list[Any] = [torch._C._dispatch_tls_local_include_set().raw_repr(), torch.is_grad_enabled()]
    sizes = array("q")
    for value in values:
        if isinstance(value, Tensor):
            if (keys := torch._C._dispatch_keys(value)).has(torch.DispatchKey.Python):
                raise TypeError("not a plain tensor")  # its sizes may be symbols, which reading them would fix
            kind.append((keys.raw_repr(), value.dtype, value.device, value.dim(), value.requires_grad))
            sizes.extend((*value.shape, *value.stride()))
        elif is_size(value):
            kind.append(int)
            sizes.append(value)
        else:
            kind.append(value is None or kind_of(value))
    for first, second, distance in neighbours(writable, values):
        kind.append((first, second))
        sizes.append(distance)
    return tuple(kind), sizes.tobytes()


def is_size(value: object) -> bool:
    return type(value) is int and -(2**63) <= value < 2**63


def neighbours(writable: int, values: Sequence[Any]) -> Iterator[tuple[int, int, int]]:
    """The pairs of tensors, one at least writable, whose address ranges meet: two indices and the bytes between."""
    ranges = [(index, *found) for index, value in enumerate(values) if writable and (found := _address_range(value))]
    for (first, device, start, stop), (second, other_device, other_start, other_stop) in combinations(ranges, 2):
        is_written = writable >> first & 1 or writable >> second & 1
        if is_written and start < other_stop and other_start < stop and device == other_device:
            yield first, second, other_start - start


def _address_range(value: object) -> tuple[torch.device, int, int] | None:
    if not isinstance(value, Tensor) or not (value.is_cpu or value.is_cuda) or value.numel() == 0:
        return None
    last = sum((size - 1) * stride for size, stride in zip(value.shape, value.stride(), strict=True))
    start = value.data_ptr()
    return (value.device, start, start + (last + 1) * value.itemsize) if start else None


read: Callable[..., tuple[Hashable, bytes]] = read_in_python
# Takes a tensor or a tuple of them, so that autograd notices what a kernel wrote.
bump: Callable[[Any], None] = torch.autograd.graph.increment_version
