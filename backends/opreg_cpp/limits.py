"""The limits of every C++ kernel: the size of a head, and torch's number of threads."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import get_num_threads

LARGEST_HEAD = 2048  # heads are buffered on the stack


def declines_sizes(defines: Mapping[str, Any]) -> str | None:
    if max(defines["head_size"], defines["value_size"]) > LARGEST_HEAD:
        return f"takes heads of up to {LARGEST_HEAD} elements"
    return None


def with_threads(kernel: Callable[..., None]) -> Callable[..., None]:
    """`kernel` with its argument `threads` filled in at each call."""
    return lambda *arguments: kernel(*arguments, get_num_threads())
