"""Cases of `attention_backward`: calls of `attention`, with their results and random gradients."""

from dataclasses import replace
from functools import partial

import torch

import opreg_reference
from opreg.core.inputs import Inputs
from opreg.core.spec import Arguments, Case
from opreg.ops.attention.cases import dense
from opreg.ops.makers import Maker


def with_gradients(make: Maker, inputs: Inputs) -> Arguments:
    forward = make(inputs)
    arguments = {name: value for name, value in forward.items() if name not in ("return_lse", "out")}
    rows = arguments["query"].shape[:-1]
    output, lse = inputs.empty(*rows, arguments["value"].shape[-1]), inputs.empty(*rows, dtype=torch.float32)
    if not output.is_meta:
        lse.copy_(opreg_reference.attention(**arguments, return_lse=True, out=output)[1])
    grad_lse = inputs.normal(*rows, dtype=torch.float32) if forward.get("return_lse") else None
    return arguments | {"output": output, "lse": lse, "grad_output": inputs.normal(*output.shape), "grad_lse": grad_lse}


def _of_a_sum(inputs: Inputs) -> Arguments:
    """`output.sum().backward()` passes one element with strides of 0."""
    arguments = with_gradients(partial(dense.call, causal=True, return_lse=True), inputs)
    names = ("grad_output", "grad_lse")
    return arguments | {name: inputs.tensor([1], arguments[name].dtype).expand_as(arguments[name]) for name in names}


def _every_option(inputs: Inputs) -> Arguments:
    options = {"causal": True, "window": 50, "soft_cap": 3.0, "scale": 0.15, "sinks": True}
    arguments = dense.packed(inputs, [70, 3], [90, 2], padding=2, heads=(3, 1), **options)
    key_range = inputs.indices([(at // 2, at + 15) for at in range(75)])
    return arguments | {"key_range": key_range, "alibi_slopes": dense.slopes(inputs, 3)}


_causal = partial(dense.call, heads=(2, 1), causal=True)

# Known scores come from large, nearly equal keys. These multiply the rounding of the saved output, and then cancel,
# so no kernel could be held to a bound. Of the large cases, those with tens of thousands of keys are inference's.
_LARGE = ("long prefill", "long window", "long chunks", "70000 queries")
_OF_ATTENTION = [
    case
    for case in dense.ATTENTION
    if (case.name in _LARGE if case.large else getattr(case.make, "func", None) is not dense.known_scores)
]

# A backward pass also walks each tile of keys through its queries, which the cases above keep short.
_OWN = [
    Case("tile edges", partial(dense.packed, q_lens=[129, 64], kv_lens=[128, 257], heads=(1, 1), causal=True)),
    Case("window over several tiles", partial(_causal, queries=260, keys=260, heads=(1, 1), window=193)),
    Case("many queries, few keys", partial(dense.call, queries=260, keys=9, heads=(4, 1))),
    Case("one KV head, many rows", partial(_causal, queries=300, keys=300, heads=(8, 1), soft_cap=9.0, sinks=True)),
    Case("keys of 192, values of 128", partial(_causal, queries=140, keys=200, sizes=(192, 128))),
    Case("head size 72", partial(_causal, queries=140, keys=200, sizes=(72, 72))),
    Case("a fully masked query amid others", partial(dense.ranged, rule=lambda at: (0, 140 * (at != 70)), tokens=140)),
    Case("only padding", partial(dense.packed, q_lens=[0], kv_lens=[4], padding=2, sinks=True)),
    Case("every option", _every_option, replay=True),
    Case("wider values", partial(_causal, sizes=(80, 256))),
    Case("latent attention", partial(_causal, sizes=(576, 512), scale=0.05)),
]

ATTENTION_BACKWARD = [
    *(replace(case, make=partial(with_gradients, case.make)) for case in [*_OF_ATTENTION, *_OWN]),
    Case("gradient of a sum", _of_a_sum),
]
