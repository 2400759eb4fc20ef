"""What all kernels share. A `tl.tuple` argument is mostly one of those in `opreg_triton.views`."""

from typing import Any

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
INFINITY = tl.constexpr(float("inf"))


@triton.jit
def await_inputs(SM: tl.constexpr) -> None:
    """On Hopper a kernel starts while the one before it still runs, and waits here."""
    if SM >= 90:
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()


@triton.jit
def head_at(heads: tl.tuple, outer: tl.tensor, inner: tl.tensor, head: tl.tensor) -> Any:
    outer, inner, head = tl.cast(outer, tl.int64), tl.cast(inner, tl.int64), tl.cast(head, tl.int64)
    return heads.data + (outer * heads.outer_stride + inner * heads.inner_stride + head * heads.head_stride)


@triton.jit
def lanes_at(rows: tl.tensor, heads: tl.tuple, lanes: tl.tensor) -> Any:
    """Pointers [rows, lanes], from `head_at`'s."""
    return rows[:, None] + lanes[None, :].to(tl.int64) * heads.lane_stride


@triton.jit
def element(vector: tl.tuple, index: tl.tensor, mask: tl.tensor) -> Any:
    return tl.load(vector[0] + tl.cast(index, tl.int64) * vector[1], mask, other=0)


@triton.jit
def scale_of(scale: tl.tuple, head: tl.tensor, mask: tl.tensor) -> Any:
    return element(scale, head, mask) if len(scale) > 1 else tl.full(head.shape, 1, tl.float32) * scale[0]
