"""`rms_norm`, `add_rms_norm` and their backward pass."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import opreg_reference
from opreg.core.call import Call
from opreg.core.spec import Arguments, Gradient, OpSpec, Tolerance, two_roundings
from opreg.core.validation import FLOAT32, need, need_dtype, need_shape
from opreg.ops import rows
from opreg.ops.norm import cases


def validate_weights(call: Call, size: int, *names: str) -> None:
    """Check the norm weights among `names` that are given, and `eps`."""
    for name in names:
        if weight := call.arguments[name]:
            need_dtype(name, weight, torch.float32, call.dtype)
            need_shape(name, weight, size)
    need(0 <= call.eps <= FLOAT32.max, "eps", call.eps, "a finite float32, and not negative")


def _validate(call: Call) -> None:
    need(call.x.ndim > 0 and call.x.shape[-1] > 0, "x", call.x, "of shape [..., D], with D at least 1")
    validate_weights(call, call.x.shape[-1], "weight")
    need(abs(call.weight_offset) <= FLOAT32.max, "weight_offset", call.weight_offset, "a finite float32")
    rows.validate_rows(call, call.x.shape[-1], "residual", "out", "grad_output", "grad_summed")


def _options(arguments: Arguments) -> Arguments:
    return {name: arguments[name] for name in ("eps", "weight_offset")}


def _gradients(_: Any, arguments: Arguments, gradients: Mapping[str, Tensor], backward: Callable[..., Any]) -> Any:
    return backward(arguments["x"], arguments["weight"], gradients["out"], **_options(arguments))


def _fused_gradients(
    _: Any, arguments: Arguments, gradients: Mapping[str, Tensor], backward: Callable[..., Any]
) -> tuple[Tensor, None, Tensor]:
    x, weight, options = arguments["x"], arguments["weight"], _options(arguments) | {"residual": arguments["residual"]}
    grad_x, grad_weight = backward(x, weight, gradients["x"], gradients["residual"], **options)
    return grad_x, None, grad_weight


RMS_NORM = OpSpec(
    "rms_norm",
    opreg_reference.rms_norm,
    primary="x",
    cases=cases.RMS_NORM,
    validate=_validate,
    features=rows.FEATURES,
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
    tolerance=lambda call, output: replace(two_roundings(call, output), same_bits=output == "residual"),
    workload=cases.fused_workload,
    allocate=lambda x, **_: (x.new_empty(x.shape), x.new_empty(x.shape)),
    gradient=Gradient(
        ("x", "residual", "weight"), _fused_gradients, backward="rms_norm_backward", twins={"residual": "x"}
    ),
    may_alias=(),
)


def _backward_tolerance(call: Call, output: str) -> Tolerance:
    """`atol` is for rows whose terms cancel, as a row of one element's do."""
    return replace(two_roundings(call, output), atol=1e-5)


RMS_NORM_BACKWARD = OpSpec(
    "rms_norm_backward",
    opreg_reference.rms_norm_backward,
    primary="x",
    cases=cases.RMS_NORM_BACKWARD,
    validate=_validate,
    results=("grad_x", "grad_weight"),
    tolerance=_backward_tolerance,
    features=rows.FEATURES,
    tokens=rows.count_rows,
    allocate=lambda x, weight, **_: (x.new_empty(x.shape), weight.new_empty(weight.shape)),
    is_backward=True,
    symbolic=True,
)
