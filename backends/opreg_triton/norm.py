"""`rms_norm`, `add_rms_norm` and their backward pass."""

from functools import partial

import torch
from torch import Tensor

from opreg import Call
from opreg_triton import claims, target
from opreg_triton.rows import RowKernel
from opreg_triton.views import optional_vector, rows_of, vector

WIDEST = 16384  # elements of a row that a program keeps in registers. The forward pass reads a longer row twice.
BACKWARD_PROGRAMS_PER_SM = 2  # each leaves a row of partial sums for the weights' gradient

implement = partial(claims.implement, features=["strided", "float32_residual", "weight_dtype", "no_weight"])
_new = partial(torch.empty_like, memory_format=torch.contiguous_format)


def _prepare(name: str, call: Call) -> RowKernel:
    activation = call.gate_activation if call.arguments.get("gate") else ""
    return RowKernel(call.device, name, int(call.x.shape[-1]), call.x.ndim - 1, WIDEST, activation=activation)


@implement("rms_norm", same_bits=True, prepare=partial(_prepare, "norm"))
def rms_norm(
    kernel: RowKernel,
    x: Tensor,
    weight: Tensor | None,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    out: Tensor | None = None,
    gate: Tensor | None = None,
    gate_activation: str = "silu",
) -> Tensor:
    if out is None:
        out = _new(x)
    rows = x.shape[:-1]
    gates = None if gate is None else rows_of(gate)
    arguments = (rows_of(x), None, optional_vector(weight), gates, rows_of(out), None, float(eps), float(weight_offset))
    kernel.launch(kernel.count_tiles(rows), rows, arguments)
    return out


@implement("add_rms_norm", same_bits=True, prepare=partial(_prepare, "norm"))
def add_rms_norm(
    kernel: RowKernel,
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    inplace: bool = False,
) -> tuple[Tensor, Tensor]:
    normed, summed = (x, residual) if inplace else (_new(x), _new(residual))
    rows = x.shape[:-1]
    tensors = (rows_of(x), rows_of(residual), optional_vector(weight), None, rows_of(normed), rows_of(summed))
    kernel.launch(kernel.count_tiles(rows), rows, (*tensors, float(eps), float(weight_offset)))
    return normed, summed


def _declines_backward(call: Call) -> str | None:
    return f"takes rows of up to {WIDEST} elements" if call.x.shape[-1] > WIDEST else target.declines(call)


@implement("rms_norm_backward", declines=_declines_backward, prepare=partial(_prepare, "norm_backward"))
def rms_norm_backward(
    kernel: RowKernel,
    x: Tensor,
    weight: Tensor,
    grad_output: Tensor,
    grad_summed: Tensor | None = None,
    *,
    residual: Tensor | None = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
) -> tuple[Tensor, Tensor]:
    *rows, size = x.shape
    programs = min(kernel.count_tiles(rows), BACKWARD_PROGRAMS_PER_SM * kernel.target.processors)
    grad_x = _new(x if residual is None else residual)
    partial_sums = x.new_empty((programs, size), dtype=torch.float32)
    added, grad_added = (None if each is None else rows_of(each) for each in (residual, grad_summed))
    inputs = (rows_of(x), added, vector(weight), rows_of(grad_output), grad_added)
    kernel.launch(programs, rows, (*inputs, rows_of(grad_x), partial_sums, float(eps), float(weight_offset)))
    return grad_x, partial_sums.sum(dim=0).to(weight.dtype)
