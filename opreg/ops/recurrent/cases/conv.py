"""Cases of `causal_conv1d`."""

from functools import partial
from typing import Any

import torch

from opreg.core.inputs import Inputs
from opreg.core.spec import Arguments, Case
from opreg.ops.recurrent.cases.batches import DECODES, DRAFTS, MIXED, Step, in_a_huge_pool, shared_cases
from opreg.ops.workload import Workload

PLAIN = Step()


def call(
    inputs: Inputs,
    step: Step = PLAIN,
    channels: int = 72,
    width: int = 4,
    *,
    state_dtype: torch.dtype | None = None,
    weight_dtype: torch.dtype | None = None,
    has_bias: bool = False,
    **options: Any,
) -> Arguments:
    return {
        "x": inputs.normal(step.tokens, channels),
        "weight": inputs.normal(channels, width, dtype=weight_dtype),
        "state": step.pool(inputs, (channels, width - 1), state_dtype),
        "batch": step.batch(inputs),
        "bias": inputs.normal(channels, dtype=weight_dtype) if has_bias else None,
        **options,
    }


def _as_vllm_keeps_it(inputs: Inputs, step: Step) -> Arguments:
    """The input is a part of a wider projection, and the state's channels are innermost."""
    arguments = call(inputs, step)
    (tokens, channels), pool = arguments["x"].shape, arguments["state"]
    x = inputs.normal(tokens, 2 * channels)[:, channels:]
    return arguments | {"x": x, "state": inputs.tensor(pool.mT).mT, "out": inputs.empty(tokens, channels)}


def _with_extremes(inputs: Inputs) -> Arguments:
    arguments = call(inputs)
    arguments["x"][5, 0], arguments["x"][20, 1], arguments["x"][9] = torch.nan, torch.nan, 3000
    return arguments


CASES = (
    *shared_cases(call),
    Case("bias, no activation", partial(call, has_bias=True, activation=None)),
    Case(
        "float32 weights and state", partial(call, has_bias=True, weight_dtype=torch.float32, state_dtype=torch.float32)
    ),
    Case("width 2", partial(call, step=MIXED, width=2)),
    Case("width 1", partial(call, width=1), dtypes=[torch.float32]),
    Case("width 7", partial(call, step=DRAFTS, width=7), dtypes=[torch.float32, torch.bfloat16]),
    Case("odd channels", partial(call, channels=37)),
    Case("channels innermost", partial(_as_vllm_keeps_it, step=MIXED)),
    Case("channels innermost, decodes", partial(_as_vllm_keeps_it, step=DECODES)),
    Case("NaN and large inputs", _with_extremes),
    Case("a model's width", partial(call, step=Step((1, 18)), channels=1540)),
    Case("a long prompt", partial(call, step=Step((3000, 1, 777)), channels=8192), large=True),
    in_a_huge_pool(call),
)


def workload(inputs: Inputs, model: Workload) -> Arguments | None:
    layer = model.recurrence
    return None if layer is None else call(inputs, Step.of(model), layer.channels, layer.conv_width)
