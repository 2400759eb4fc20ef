"""Cases of the norms. Most serve all three operators: `rows` makes each argument that has the shape of `x`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opreg.core.inputs import Inputs
from opreg.core.spec import Arguments, Case
from opreg.ops.makers import fused, misaligned, spread
from opreg.ops.workload import Workload

SIZE = 128
SIXTEEN_BITS = (torch.float16, torch.bfloat16)


def call(
    inputs: Inputs,
    shape: Sequence[int] = (6, SIZE),
    *,
    names: Sequence[str] = ("x",),
    wide: Sequence[str] = (),
    rows: Callable[[Inputs], Tensor] | None = None,
    weight_dtype: torch.dtype | None = None,
    **options: Any,
) -> Arguments:
    """The arguments in `wide` are float32."""
    made = {name: rows(inputs) if rows else inputs.normal(*shape) for name in names}
    made |= {name: inputs.normal(*shape, dtype=torch.float32) for name in wide}
    return made | {"weight": inputs.normal(made["x"].shape[-1], dtype=weight_dtype)} | options


def _of_mixed_sizes(inputs: Inputs) -> Tensor:
    """Squares beyond float16's range, squares below it, and a row of zeros."""
    factors = torch.tensor([[3000.0], [1e-4], [0.0], [1.0]], device=inputs.device)
    return inputs.tensor(inputs.normal(4, SIZE, dtype=torch.float32) * factors)


def _with_nan(inputs: Inputs) -> Tensor:
    rows = inputs.normal(4, SIZE)
    rows[1, 5] = torch.nan
    return rows


def _past_32_bit_offsets(inputs: Inputs) -> Tensor:
    return inputs.empty(3, 2**30 + 64)[:, :SIZE].copy_(inputs.normal(3, SIZE))


def _cases(make: Callable[..., Arguments]) -> tuple[Case, ...]:
    return (
        Case("plain", make),
        Case("a model's width", partial(make, shape=(3, 4096)), replay=True),
        Case("a width that is no power of two", partial(make, shape=(2, 3, 2304), eps=1e-5)),
        Case("odd width", partial(make, shape=(5, 333))),
        Case("one row of one element", partial(make, shape=(1,), eps=0.5)),
        Case("Llama 405B's width", partial(make, shape=(2, 16384)), dtypes=[torch.bfloat16]),
        Case("a very wide row", partial(make, shape=(2, 70000)), dtypes=[torch.float16]),
        Case("Gemma's offset", partial(make, weight_offset=1.0)),
        Case("float32 weights, large eps", partial(make, weight_dtype=torch.float32, eps=0.5)),
        Case("float16 weights", partial(make, weight_dtype=torch.float16), dtypes=[torch.float32, torch.bfloat16]),
        Case("heads of a fused QKV", partial(make, rows=lambda inputs: fused(inputs, 7, SIZE, 5, 2, 2)[0])),
        Case("heads before tokens", partial(make, rows=lambda inputs: inputs.normal(2, 5, 3, SIZE).transpose(1, 2))),
        Case("five dimensions", partial(make, shape=(2, 1, 3, 2, SIZE))),
        Case("large, small and zero rows", partial(make, rows=_of_mixed_sizes)),
        Case("NaN stays in its row", partial(make, rows=_with_nan)),
        Case("five dimensions with gaps", spread(partial(make, shape=(2, 2, 3, 2, 8)))),
        Case("misaligned", misaligned(make)),
        Case("gaps between elements", spread(make)),
        Case("zero tokens", partial(make, shape=(0, SIZE))),
        Case("70000 tokens", partial(make, shape=(70000, SIZE)), large=True),
        Case("3000 wide tokens", partial(make, shape=(3000, 4096)), large=True),
    )


def _onto_itself(inputs: Inputs) -> Arguments:
    _, key, _ = fused(inputs, 7, SIZE, 4, 2, 2)
    return call(inputs) | {"x": key, "out": key}


gated_call = partial(call, names=("x", "gate"))

RMS_NORM = (
    *_cases(call),
    Case("no weights", partial(call, shape=(3, 4096), weight=None)),
    Case("a gate on heads", partial(gated_call, shape=(5, 3, SIZE)), replay=True),
    Case("a sigmoid gate, no weights", partial(gated_call, shape=(5, 333), gate_activation="sigmoid", weight=None)),
    Case("large and small gates", partial(gated_call, rows=_of_mixed_sizes)),
    Case("a gate with gaps", spread(gated_call)),
    Case("a gate on a very wide row", partial(gated_call, shape=(2, 70000)), dtypes=[torch.float16]),
    Case("out", lambda inputs: call(inputs) | {"out": inputs.empty(6, 3 * SIZE)[:, SIZE:-SIZE]}),
    Case("out is x", _onto_itself),
    Case("one row for all tokens", partial(call, rows=lambda inputs: inputs.normal(SIZE).expand(3, -1))),
    Case("past 32-bit offsets", partial(call, rows=_past_32_bit_offsets), dtypes=[torch.float16], large=True),
)

fused_call = partial(call, names=("x", "residual"))
_wide_residual = partial(call, wide=("residual",))
_narrow = partial(Case, dtypes=SIXTEEN_BITS)

ADD_RMS_NORM = (
    *_cases(fused_call),
    Case("no weights", partial(fused_call, shape=(3, 4096), weight=None)),
    Case("in place", partial(fused_call, shape=(3, 4096), inplace=True), replay=True),
    Case("in place, odd width", partial(fused_call, shape=(5, 333), inplace=True)),
    Case("in place, very wide", partial(fused_call, shape=(2, 70000), inplace=True), dtypes=[torch.float16]),
    Case("in place, with gaps", spread(partial(fused_call, inplace=True))),
    _narrow("float32 residual", partial(_wide_residual, shape=(3, 4096))),
    _narrow("float32 residual, in place", partial(_wide_residual, shape=(3, 4096), inplace=True), replay=True),
    _narrow("float32 residual, misaligned", misaligned(partial(_wide_residual, shape=(3, 4096)))),
    _narrow(
        "float32 residual and weights, odd width", partial(_wide_residual, shape=(5, 333), weight_dtype=torch.float32)
    ),
    Case(
        "float32 residual, very wide", partial(_wide_residual, shape=(2, 70000), inplace=True), dtypes=[torch.float16]
    ),
)

RMS_NORM_BACKWARD = (
    *_cases(partial(call, names=("x", "grad_output"))),
    Case("after an addition", partial(call, shape=(300, SIZE), names=("x", "residual", "grad_output", "grad_summed"))),
    _narrow("float32 residual", partial(call, names=("x", "grad_output"), wide=("residual", "grad_summed"))),
    Case("gradient of a sum", lambda inputs: call(inputs) | {"grad_output": inputs.normal(1).expand(6, SIZE)}),
)


def workload(inputs: Inputs, model: Workload) -> Arguments:
    if layer := model.recurrence:
        activation = "sigmoid" if layer.gates_channels else "silu"
        return gated_call(inputs, (model.tokens, layer.heads[1], layer.sizes[1]), gate_activation=activation)
    return call(inputs, (model.tokens, model.hidden_size))


def fused_workload(inputs: Inputs, model: Workload) -> Arguments:
    return fused_call(inputs, (model.tokens, model.hidden_size), inplace=True)
