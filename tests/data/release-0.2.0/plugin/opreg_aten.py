"""A plugin: the backend "aten", on torch's own fused kernels, and the operator `layer_norm`.

After `pip install examples/plugin`, both show in `opreg info`, `opreg parity` and `opreg tune`.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from opreg import Call, Case, Inputs, InvalidInputError, OpSpec, registry


def declines(call: Call) -> str | None:
    if call.query.ndim != 3 or call.query.numel() == 0 or call.key.numel() == 0:
        return "takes one sequence with queries and keys"
    if call.causal and call.query.shape[0] != call.key.shape[0]:
        return "aligns a causal mask at the first key, not at the last"
    return None


# The signature has no soft_cap, window, scale or sinks, so calls that set one go to another backend.
@registry.implement("attention", backend="aten", devices=["cpu"], features=["strided"], declines=declines)
def attention(query: Tensor, key: Tensor, value: Tensor, *, causal: bool = False) -> Tensor:
    query, key, value = (rows.transpose(0, 1)[None] for rows in (query, key, value))
    out = functional.scaled_dot_product_attention(query, key, value, is_causal=causal, enable_gqa=True)
    return out[0].transpose(0, 1).contiguous()


def reference(x: Tensor, weight: Tensor, *, eps: float = 1e-6) -> Tensor:
    """Give each row of x [T, D] mean 0 and variance 1, and multiply it by weight [D]."""
    centred = x.double() - x.double().mean(dim=-1, keepdim=True)
    return (centred * torch.rsqrt(centred.square().mean(dim=-1, keepdim=True) + eps) * weight).to(x.dtype)


def validate(call: Call) -> None:
    if call.x.ndim != 2 or call.weight.shape != call.x.shape[1:] or call.weight.dtype != call.dtype:
        raise InvalidInputError(f"x is {call.x} and weight is {call.weight}, but they must be [T, D] and [D]")


def example(inputs: Inputs, tokens: int = 5, size: int = 64, std: float = 1.0) -> dict[str, Any]:
    return {"x": inputs.normal(tokens, size, std=std), "weight": inputs.normal(size)}


registry.declare(
    OpSpec(
        "layer_norm",
        reference,
        primary="x",
        validate=validate,
        cases=[
            Case("plain", example),
            Case("squares beyond float16", lambda inputs: example(inputs, std=1000)),
            Case("large eps", lambda inputs: example(inputs) | {"eps": 0.5}),
        ],
        workload=lambda inputs, model: example(inputs, model.tokens, model.query_heads * model.head_size),
    )
)


@registry.implement("layer_norm", backend="aten")
def layer_norm(x: Tensor, weight: Tensor, *, eps: float = 1e-6) -> Tensor:
    return functional.layer_norm(x, weight.shape, weight, eps=eps)
