"""Cases of `merge_attention`."""

from collections.abc import Sequence
from functools import partial

import torch

from opreg.core.inputs import Inputs
from opreg.core.spec import Arguments, Case
from opreg.ops.makers import misaligned, spread
from opreg.ops.workload import Workload


def call(inputs: Inputs, shape: Sequence[int] = (5, 4, 128), spread_of_lse: float = 2.0) -> Arguments:
    outs = {name: inputs.normal(*shape) for name in ("out_a", "out_b")}
    lses = {name: inputs.normal(*shape[:-1], std=spread_of_lse, dtype=torch.float32) for name in ("lse_a", "lse_b")}
    return outs | lses


def _empty_parts(inputs: Inputs, mark: float = -torch.inf) -> Arguments:
    """Token 0 has no part a, token 2 no part b, and token 1 neither."""
    arguments = call(inputs)
    for part, rows in (("a", slice(0, 2)), ("b", slice(1, 3))):
        arguments[f"lse_{part}"][rows], arguments[f"out_{part}"][rows] = mark, torch.nan
    return arguments


def _heads_before_tokens(inputs: Inputs) -> Arguments:
    return {name: tensor.transpose(1, 2) for name, tensor in call(inputs, (2, 4, 3, 128)).items()}


MERGE_ATTENTION = (
    Case("plain", call),
    Case("one decode step", partial(call, shape=(4, 64))),
    Case("head size 20", partial(call, shape=(2, 3, 3, 20))),
    Case("far apart", partial(call, spread_of_lse=500.0)),
    Case("empty parts", _empty_parts),
    Case("empty parts, as FlashAttention-2 marks them", partial(_empty_parts, mark=torch.inf)),
    Case("heads before tokens", _heads_before_tokens),
    Case("misaligned", misaligned(call)),
    Case("gaps between channels", spread(call)),
    Case("zero tokens", partial(call, shape=(0, 4, 128))),
    Case("70000 tokens", partial(call, shape=(70000, 2, 64)), large=True),
)


def workload(inputs: Inputs, model: Workload) -> Arguments:
    return call(inputs, (model.tokens, model.query_heads, model.sizes[1]))
