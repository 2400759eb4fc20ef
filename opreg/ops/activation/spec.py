"""`act_and_mul` and its backward pass."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

import opreg_reference
from opreg.core.call import Call
from opreg.core.spec import Arguments, Gradient, OpSpec
from opreg.core.validation import need
from opreg.ops import rows
from opreg.ops.activation import cases


def _validate(call: Call) -> None:
    x = call.x
    need(x.ndim > 0 and x.shape[-1] > 0 and x.shape[-1] % 2 == 0, "x", x, "of shape [..., 2 * I], with I at least 1")
    rows.validate_rows(call, x.shape[-1] // 2, "out", "grad_output")


def _gradient(_: Any, arguments: Arguments, gradients: Mapping[str, Tensor], backward: Callable[..., Any]) -> Any:
    return (backward(arguments["x"], gradients["out"], arguments["activation"]),)


ACT_AND_MUL = OpSpec(
    "act_and_mul",
    opreg_reference.act_and_mul,
    primary="x",
    cases=cases.ACT_AND_MUL,
    validate=_validate,
    features=rows.FEATURES,
    tokens=rows.count_rows,
    workload=cases.workload,
    allocate=lambda x, **_: x.new_empty(*x.shape[:-1], x.shape[-1] // 2),
    gradient=Gradient(("x",), _gradient, backward="act_and_mul_backward"),
    head_dims=rows.sharded_dims,
    symbolic=True,
)

ACT_AND_MUL_BACKWARD = OpSpec(
    "act_and_mul_backward",
    opreg_reference.act_and_mul_backward,
    primary="x",
    cases=cases.ACT_AND_MUL_BACKWARD,
    validate=_validate,
    results=("grad_x",),
    features=rows.FEATURES,
    tokens=rows.count_rows,
    allocate=lambda x, **_: x.new_empty(x.shape),
    is_backward=True,
    symbolic=True,
)
