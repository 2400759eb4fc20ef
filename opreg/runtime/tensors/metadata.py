"""Reading from a call's arguments all that checks and selection can see.

`read` and `bump` run in every eager call. `opreg.kit` replaces them with native twins once a compiler has built those.
"""

from array import array
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import combinations
from operator import mul
from typing import Any

import torch
from torch import Tensor

from opreg.core.call import cache_key
from opreg.core.validation import is_plain


def read_in_python(writable: int, *values: Any) -> tuple[Hashable, bytes]:
    """The call's cache key, and its sizes as int64s. Bit `i` of `writable` says that some calls write `values[i]`.

    The sizes are each tensor's shape and strides and each int, in turn, and then the distance of each of `neighbours`.
    The key is everything else: dtypes, devices, other values, and the modes and transforms that torch is in.
    """
    if torch._C._is_tracing():
        raise TypeError("reading a shape would be recorded")
    key: list[Any] = [active_keys().raw_repr()]
    sizes: list[int] = []
    for value in values:
        if isinstance(value, Tensor):
            if type(value) is not Tensor and not is_plain(value):
                raise TypeError("not a plain tensor")  # its sizes may be symbols, which reading them would fix
            shape = value.shape
            key += (
                torch._C._dispatch_keys(value).raw_repr(),
                value.dtype,
                value.device,
                len(shape),
                value.requires_grad and torch.is_grad_enabled(),
            )
            sizes += *shape, *value.stride()
        elif is_size(value):
            key.append(int)
            sizes.append(value)
        else:
            key.append(None if value is None else cache_key(value))
    for first, second, distance in neighbours(writable, values):
        key.append((first, second))
        sizes.append(distance)
    return tuple(key), array("q", sizes).tobytes()


def active_keys() -> torch.DispatchKeySet:
    """The dispatch keys that this thread's modes and transforms add to every call."""
    return torch._C._dispatch_tls_local_include_set() - torch._C._dispatch_tls_local_exclude_set()


def is_size(value: object) -> bool:
    return type(value) is int and -(2**63) <= value < 2**63


def neighbours(writable: int, values: Sequence[Any]) -> Iterator[tuple[int, int, int]]:
    """The pairs of tensors, one at least writable, whose address ranges meet: two indices and the bytes between."""
    ranges = []
    for index, value in enumerate(values if writable else ()):
        if (
            isinstance(value, Tensor)
            and (value.is_cpu or value.is_cuda)
            and value.numel()
            and (start := value.data_ptr())
        ):
            strides = value.stride()
            elements = sum(map(mul, value.shape, strides)) - sum(strides) + 1
            ranges.append((index, start, start + elements * value.itemsize))
    for (first, start, stop), (second, other_start, other_stop) in combinations(ranges, 2):
        meet = start < other_stop and other_start < stop
        if meet and (writable >> first | writable >> second) & 1 and values[first].device == values[second].device:
            yield first, second, other_start - start


read: Callable[..., tuple[Hashable, bytes]] = read_in_python
# Takes a tensor or a tuple of them, so that autograd notices what a kernel wrote.
bump: Callable[[Any], None] = torch.autograd.graph.increment_version
