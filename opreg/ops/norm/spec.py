"""`rms_norm`, `add_rms_norm` and their backward pass."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import opreg_reference
from opreg.core.call import Call
from opreg.core.dtypes import FLOATS
from opreg.core.spec import Arguments, Gradient, OpSpec, Tolerance, two_roundings
from opreg.core.validation import FLOAT32, need, need_dtype, need_shape
from opreg.ops import rows
from opreg.ops.norm import cases

# Kinds of input that an implementation which knows one dtype of rows would misread.
FEATURES = rows.FEATURES | {
    "float32_residual": lambda call: _sum_dtype(call) != call.dtype,
    "weight_dtype": lambda call: bool(call.weight) and call.weight.dtype not in (torch.float32, call.dtype),
    "no_weight": lambda call: not call.weight,
}


def _sum_dtype(call: Call) -> torch.dtype:
    dtype: torch.dtype = (call.arguments.get("residual") or call.x).dtype
    return dtype


def validate_weights(call: Call, size: int, *names: str, dtypes: Sequence[torch.dtype] = ()) -> None:
    """Check the given norm weights among `names`, and their options. Without `dtypes`, float32 or the call's."""
    for name in names:
        if weight := call.arguments[name]:
            need_dtype(name, weight, *dtypes or (torch.float32, call.dtype))
            need_shape(name, weight, size)
    need(0 <= call.eps <= FLOAT32.max, "eps", call.eps, "a finite float32, and not negative")
    if offset := call.arguments.get("weight_offset"):
        need(abs(offset) <= FLOAT32.max, "weight_offset", offset, "a finite float32")
        need(any(call.arguments[name] for name in names), "weight_offset", offset, f"0 without {' or '.join(names)}")


def _validate(call: Call) -> None:
    need(call.x.ndim > 0 and call.x.shape[-1] > 0, "x", call.x, "of shape [..., D], with D at least 1")
    validate_weights(call, call.x.shape[-1], "weight", dtypes=FLOATS)
    rows.validate_rows(call, call.x.shape[-1], "out", "grad_output", "gate")
    for name, dtypes in (("residual", (call.dtype, torch.float32)), ("grad_summed", (_sum_dtype(call),))):
        if summed := call.arguments.get(name):
            need_dtype(name, summed, *dtypes)
            need_shape(name, summed, *call.x.shape)


def _options(arguments: Arguments) -> Arguments:
    return {name: arguments[name] for name in ("eps", "weight_offset")}


def _weight(arguments: Arguments) -> Tensor:
    x, weight = arguments["x"], arguments["weight"]
    ones_if_none: Tensor = x.new_ones(x.shape[-1]) if weight is None else weight
    return ones_if_none


def _gradients(
    forward: Callable[..., Tensor], arguments: Arguments, gradients: Mapping[str, Tensor], backward: Callable[..., Any]
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    x, weight, gate, gradient = arguments["x"], arguments["weight"], arguments["gate"], gradients["out"]
    grad_gate = None
    if gate is not None:
        is_silu, share = arguments["gate_activation"] == "silu", gate.float().sigmoid()
        slope = share * (1 + gate * (1 - share) if is_silu else 1 - share)
        grad_gate = (slope * gradient * forward(x=x, weight=weight, **_options(arguments))).to(x.dtype)
        gradient = (gradient * (share * gate if is_silu else share)).to(x.dtype)
    grad_x, grad_weight = backward(x, _weight(arguments), gradient, **_options(arguments))
    return grad_x, None if weight is None else grad_weight, grad_gate


def _fused_gradients(
    _: Any, arguments: Arguments, gradients: Mapping[str, Tensor], backward: Callable[..., Any]
) -> tuple[Tensor, None, Tensor | None]:
    options = _options(arguments) | {"residual": arguments["residual"]}
    grad_sum, grad_weight = backward(
        arguments["x"], _weight(arguments), gradients["x"], gradients["residual"], **options
    )
    return grad_sum, None, None if arguments["weight"] is None else grad_weight


def _fused_tolerance(call: Call, output: str) -> Tolerance:
    if output == "x":
        return two_roundings(call, output)
    return replace(_roundings_in(_sum_dtype(call), call, output), same_bits=True)


def _roundings_in(dtype: torch.dtype, call: Call, output: str) -> Tolerance:
    return two_roundings(Call(call.device, dtype, call.arguments), output)


RMS_NORM = OpSpec(
    "rms_norm",
    opreg_reference.rms_norm,
    primary="x",
    cases=cases.RMS_NORM,
    validate=_validate,
    features=FEATURES,
    tokens=rows.count_rows,
    workload=cases.workload,
    allocate=lambda x, **_: x.new_empty(x.shape),
    gradient=Gradient(("x", "weight", "gate"), _gradients, backward="rms_norm_backward"),
    later_options=["gate", "gate_activation"],
    head_dims=rows.sharded_dims,
    may_alias=("x", "out"),
    symbolic=True,
)

ADD_RMS_NORM = replace(
    RMS_NORM,
    name="add_rms_norm",
    reference=opreg_reference.add_rms_norm,
    cases=cases.ADD_RMS_NORM,
    results=("x", "residual"),
    tolerance=_fused_tolerance,
    workload=cases.fused_workload,
    allocate=lambda x, residual, **_: (x.new_empty(x.shape), residual.new_empty(x.shape)),
    # Autograd rounds the gradient of a float32 residual to the dtype of x.
    gradient=Gradient(
        ("residual", "x", "weight"), _fused_gradients, backward="rms_norm_backward", twins={"x": "residual"}
    ),
    later_options=(),
    may_alias=(),
)


def _backward_tolerance(call: Call, output: str) -> Tolerance:
    """`atol` is for rows whose terms cancel, as a row of one element's do."""
    dtypes = [_sum_dtype(call)] if output == "grad_x" else [call.dtype, call.weight.dtype]
    return Tolerance(rtol=max(_roundings_in(dtype, call, output).rtol for dtype in dtypes), atol=1e-5)


def _allocate_gradients(x: Tensor, weight: Tensor, residual: Tensor | None, **_: Any) -> tuple[Tensor, Tensor]:
    return (x if residual is None else residual).new_empty(x.shape), weight.new_empty(weight.shape)


RMS_NORM_BACKWARD = OpSpec(
    "rms_norm_backward",
    opreg_reference.rms_norm_backward,
    primary="x",
    cases=cases.RMS_NORM_BACKWARD,
    validate=_validate,
    results=("grad_x", "grad_weight"),
    tolerance=_backward_tolerance,
    features=FEATURES,
    tokens=rows.count_rows,
    allocate=_allocate_gradients,
    is_backward=True,
    symbolic=True,
)
