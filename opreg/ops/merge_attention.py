"""`merge_attention`."""

import math

import torch

import opreg_reference
from opreg.call import Call
from opreg.ops import attention
from opreg.ops.cases import merge_attention as cases
from opreg.spec import OpSpec
from opreg.validation import need, need_dtype, need_shape


def _validate(call: Call) -> None:
    shape = call.out_a.shape
    need(len(shape) >= 2 and shape[-1] > 0, "out_a", call.out_a, "of shape [..., H, D]")
    need_dtype("out_b", call.out_b, call.dtype)
    need_shape("out_b", call.out_b, *shape)
    for name in ("lse_a", "lse_b"):
        need_dtype(name, call.arguments[name], torch.float32)
        need_shape(name, call.arguments[name], *shape[:-1])


MERGE_ATTENTION = OpSpec(
    "merge_attention",
    opreg_reference.merge_attention,
    primary="out_a",
    cases=cases.MERGE_ATTENTION,
    validate=_validate,
    results=("out", "lse"),
    tolerance=attention.tolerance,
    tokens=lambda call: math.prod(call.out_a.shape[:-2]),
    workload=cases.workload,
    allocate=lambda out_a, **_: attention.allocate(out_a, out_a, return_lse=True),
    head_dims=lambda arguments: attention.HEAD_DIMS | {"out_a": -2, "out_b": -2, "lse_a": -1, "lse_b": -1},
)
