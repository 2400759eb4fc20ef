"""What all kernels share. A `tl.tuple` argument is a named tuple: one of `opreg_triton.views`, or of a module here.

Triton turns every constant in a tuple into a tensor when the tuple is assigned, except None. So a field that is None
switches code off at compile time, and all other constants travel in the kernel's traits. Triton 3.6 cannot return a
tuple that holds None, so the caller builds those; nor can it compare one with None.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
INFINITY = tl.constexpr(float("inf"))


class Place(NamedTuple):
    """The (outer, inner) of `views.Heads`."""

    outer: tl.tensor
    inner: tl.tensor


@triton.jit
def await_inputs(SM: tl.constexpr) -> None:
    """Programmatic dependent launch: from Hopper on, a kernel starts while the one before it runs, and waits here."""
    if SM >= 90:
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()


@triton.jit
def head_at(heads: tl.tuple, outer: tl.tensor, inner: tl.tensor, head: tl.tensor) -> Any:
    outer = tl.cast(outer, tl.int64)
    inner = tl.cast(inner, tl.int64)
    head = tl.cast(head, tl.int64)
    return heads.data + (outer * heads.outer_stride + inner * heads.inner_stride + head * heads.head_stride)


@triton.jit
def channels_at(rows: tl.tensor, heads: tl.tuple, channels: tl.tensor) -> Any:
    """Pointers [rows, channels], from `head_at`'s."""
    return rows[:, None] + channels[None, :].to(tl.int64) * heads.element_stride


@triton.jit
def only_if(condition: tl.tensor, flags: tl.tensor) -> Any:
    """`condition & flags` for a scalar condition, which Triton 3.9's interpreter would broadcast as an integer."""
    return tl.where(condition, flags, False)


@triton.jit
def element(vector: tl.tuple, index: tl.tensor, exists: tl.tensor) -> Any:
    return tl.load(vector.data + tl.cast(index, tl.int64) * vector.stride, exists, other=0)


@triton.jit
def scale_of(scale: tl.tuple, head: tl.tensor, exists: tl.tensor) -> Any:
    """`scale` is a Vector, a Number or ()."""
    scales = tl.full(head.shape, 1, tl.float32)
    if len(scale) == 1:
        scales *= scale.number
    elif len(scale) > 1:
        scales = element(scale, head, exists)
    return scales
