"""What all of this backend's implementations claim."""

from collections.abc import Callable
from typing import Any, TypeVar

from opreg import Call, kit, registry
from opreg.kit import CacheShape
from opreg_cuda import nvcc

MOST_THREADS = 2**31 - 1024  # of a launch, since kernels divide a thread's index as a 31-bit number
LARGEST_PACKED_HEAD = 1024  # a warp holds a whole row

_Function = TypeVar("_Function", bound=Callable[..., Any])


def implement(
    op: str, *, prepare: Callable[[Call], object], declines: Callable[[Call], str | None] | None = None, **claims: Any
) -> Callable[[_Function], _Function]:
    return registry.implement(
        op,
        declines=kit.declining_unbuilt(declines, prepare, nvcc.toolchain_for),
        prepare=prepare,
        symbolic=True,
        backend="cuda",
        devices=["cuda"],
        graph_safe=True,
        **claims,
    )


def declines_packed_rows(call: Call) -> str | None:
    shapes = (CacheShape.of_keys(call.arguments), CacheShape.of_values(call.arguments)) if call.kv_format else ()
    if any(shape.head_size > LARGEST_PACKED_HEAD for shape in shapes):
        return f"takes a kv_format with heads of up to {LARGEST_PACKED_HEAD} elements"
    return None
