"""Cases of `act_and_mul` and its backward pass."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, get_args

import torch
from torch import Tensor

from opreg.core.inputs import Inputs
from opreg.core.spec import Arguments, Case
from opreg.ops.makers import misaligned, spread
from opreg.ops.workload import Workload
from opreg_reference.activation import Activation

ACTIVATIONS = get_args(Activation)
GPT_OSS: Arguments = {"limit": 7.0, "alpha": 1.702, "up_offset": 1.0, "interleaved": True}


def call(
    inputs: Inputs,
    shape: Sequence[int] = (6, 512),
    rows: Callable[[Inputs], Tensor] | None = None,
    std: float = 1.0,
    **options: Any,
) -> Arguments:
    return {"x": rows(inputs) if rows else inputs.normal(*shape, std=std)} | options


def backward_call(inputs: Inputs, **keywords: Any) -> Arguments:
    arguments = call(inputs, **keywords)
    *tokens, width = arguments["x"].shape
    return arguments | {"grad_output": inputs.normal(*tokens, width // 2)}


def _extreme_gates(inputs: Inputs) -> Tensor:
    """Their exponentials and cubes overflow. The other half brings each result back to about 1."""
    largest = torch.finfo(inputs.dtype).max / 64
    gates = torch.tensor([sign * size for size in (0, 1e-6, 12, 90, 200, largest) for sign in (1, -1)] + [torch.nan])
    return inputs.tensor(torch.stack([gates, 1 / gates.abs().clamp(min=1)], dim=1).repeat_interleave(8, dim=1))


def _past_32_bit_offsets(inputs: Inputs) -> Tensor:
    return inputs.empty(3, 2**30 + 64)[:, :512].copy_(inputs.normal(3, 512))


def _cases(make: Callable[..., Arguments]) -> tuple[Case, ...]:
    return (
        Case("plain", make),
        *(
            Case(name, partial(make, shape=(2, 3, 2 * 2816), std=3, activation=name), replay=True)
            for name in ACTIVATIONS
        ),
        *(Case(f"{name}, extreme gates", partial(make, rows=_extreme_gates, activation=name)) for name in ACTIVATIONS),
        Case("DeepSeek V4's clamp", partial(make, std=8, limit=10.0)),
        Case("a clamp on extreme gates", partial(make, rows=_extreme_gates, activation="gelu", limit=12.0)),
        Case("gpt-oss", partial(make, shape=(3, 2 * 2880), std=5, **GPT_OSS), replay=True),
        Case("gpt-oss, odd width with gaps", spread(partial(make, shape=(5, 2 * 333), std=5, **GPT_OSS))),
        Case("odd width", partial(make, shape=(5, 2 * 333))),
        Case("one row of one element", partial(make, shape=(2,))),
        Case("part of wider rows", partial(make, rows=lambda inputs: inputs.normal(6, 1024)[:, 256:768])),
        Case("transposed tokens", partial(make, rows=lambda inputs: inputs.normal(2, 5, 3, 64).permute(2, 0, 1, 3))),
        Case("five dimensions", partial(make, shape=(2, 1, 3, 2, 64))),
        Case("five dimensions with gaps", spread(partial(make, shape=(2, 2, 3, 2, 8)))),
        Case("misaligned", misaligned(make)),
        Case("gaps between elements", spread(make)),
        Case("zero tokens", partial(make, shape=(0, 512))),
        Case("70000 tokens", partial(make, shape=(70000, 128)), large=True),
        Case("1000 wide tokens", partial(make, shape=(1000, 2 * 14336)), large=True),
    )


ACT_AND_MUL = (
    *_cases(call),
    Case("out", lambda inputs: call(inputs) | {"out": inputs.empty(6, 3 * 256)[:, 256:512]}),
    Case("past 32-bit offsets", partial(call, rows=_past_32_bit_offsets), dtypes=[torch.float16], large=True),
)

ACT_AND_MUL_BACKWARD = (
    *_cases(backward_call),
    Case("gradient of a sum", lambda inputs: call(inputs) | {"grad_output": inputs.normal(1).expand(6, 256)}),
)


def workload(inputs: Inputs, model: Workload) -> Arguments:
    return call(inputs, (model.tokens, 2 * model.intermediate_size), activation=model.activation)
