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
    "weight_dtype": lambda call: call.weight.dtype not in (torch.float32, call.dtype),
}


def _sum_dtype(call: Call) -> torch.dtype:
    dtype: torch.dtype = (call.arguments.get("residual") or call.x).dtype
    return dtype


def validate_weights(call: Call, size: int, *names: str, dtypes: Sequence[torch.dtype] = ()) -> None:
    """Check the norm weights among `names` that are given, and `eps`. Without `dtypes`, float32 or the call's."""
    for name in names:
        if weight := call.arguments[name]:
            need_dtype(name, weight, *dtypes or (torch.float32, call.dtype))
            need_shape(name, weight, size)
    need(0 <= call.eps <= FLOAT32.max, "eps", call.eps, "a finite float32, and not negative")


def _validate(call: Call) -> None:
    need(call.x.ndim > 0 and call.x.shape[-1] > 0, "x", call.x, "of shape [..., D], with D at least 1")
    validate_weights(call, call.x.shape[-1], "weight", dtypes=FLOATS)
    need(abs(call.weight_offset) <= FLOAT32.max, "weight_offset", call.weight_offset, "a finite float32")
    rows.validate_rows(call, call.x.shape[-1], "out", "grad_output")
    for name, dtypes in (("residual", (call.dtype, torch.float32)), ("grad_summed", (_sum_dtype(call),))):
        if summed := call.arguments.get(name):
            need_dtype(name, summed, *dtypes)
            need_shape(name, summed, *call.x.shape)


def _options(arguments: Arguments) -> Arguments:
    return {name: arguments[name] for name in ("eps", "weight_offset")}


def _gradients(_: Any, arguments: Arguments, gradients: Mapping[str, Tensor], backward: Callable[..., Any]) -> Any:
    return backward(arguments["x"], arguments["weight"], gradients["out"], **_options(arguments))


def _fused_gradients(
    _: Any, arguments: Arguments, gradients: Mapping[str, Tensor], backward: Callable[..., Any]
) -> tuple[Tensor, None, Tensor]:
    x, weight, options = arguments["x"], arguments["weight"], _options(arguments) | {"residual": arguments["residual"]}
    grad_sum, grad_weight = backward(x, weight, gradients["x"], gradients["residual"], **options)
    return grad_sum, None, grad_weight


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
    gradient=Gradient(("x", "weight"), _gradients, backward="rms_norm_backward"),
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
