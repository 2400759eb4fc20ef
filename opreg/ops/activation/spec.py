"""`act_and_mul` and its backward pass."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

import opreg_reference
from opreg.core.call import Call
from opreg.core.spec import Arguments, Gradient, OpSpec
from opreg.core.validation import FLOAT32, need
from opreg.ops import rows
from opreg.ops.activation import cases

OPTIONS = ("limit", "alpha", "up_offset", "interleaved")


def _validate(call: Call) -> None:
    x = call.x
    need(x.ndim > 0 and x.shape[-1] > 0 and x.shape[-1] % 2 == 0, "x", x, "of shape [..., 2 * I], with I at least 1")
    rows.validate_rows(call, x.shape[-1] // 2, "out", "grad_output")
    need(
        call.limit is None or 0 < call.limit <= FLOAT32.max, "limit", call.limit, "a positive, finite float32, or None"
    )
    need(0 < call.alpha <= FLOAT32.max, "alpha", call.alpha, "a positive, finite float32")
    need(call.alpha == 1 or call.activation == "silu", "alpha", call.alpha, '1 unless the activation is "silu"')
    need(abs(call.up_offset) <= FLOAT32.max, "up_offset", call.up_offset, "a finite float32")


def _gradient(_: Any, arguments: Arguments, gradients: Mapping[str, Tensor], backward: Callable[..., Any]) -> Any:
    options = {name: arguments[name] for name in OPTIONS}
    return (backward(arguments["x"], gradients["out"], arguments["activation"], **options),)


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
    later_options=OPTIONS,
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
    later_options=OPTIONS,
    is_backward=True,
    symbolic=True,
)
