"""Cases of `attention_backward`: those of `attention`, with their results and random gradients."""

from dataclasses import replace
from functools import partial

import torch

import opreg_reference
from opreg.core.inputs import Inputs
from opreg.core.spec import Arguments
from opreg.ops.attention.cases import dense
from opreg.ops.makers import Maker


def _with_gradients(make: Maker, inputs: Inputs) -> Arguments:
    forward = make(inputs)
    arguments = {name: value for name, value in forward.items() if name not in ("return_lse", "out")}
    rows = arguments["query"].shape[:-1]
    output, lse = inputs.empty(*rows, arguments["value"].shape[-1]), inputs.empty(*rows, dtype=torch.float32)
    if not output.is_meta:
        lse.copy_(opreg_reference.attention(**arguments, return_lse=True, out=output)[1])
    grad_lse = inputs.normal(*rows, dtype=torch.float32) if forward.get("return_lse") else None
    return arguments | {"output": output, "lse": lse, "grad_output": inputs.normal(*output.shape), "grad_lse": grad_lse}


# Known scores come from large, nearly equal keys. These multiply the rounding of the saved output, and then cancel,
# so no kernel could be held to a bound.
ATTENTION_BACKWARD = [
    replace(case, make=partial(_with_gradients, case.make))
    for case in dense.ATTENTION
    if not case.large and getattr(case.make, "func", None) is not dense.known_scores
]
