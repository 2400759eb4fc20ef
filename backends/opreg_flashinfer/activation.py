"""`act_and_mul`."""

from collections.abc import Callable

from torch import Tensor

from opreg import Call, registry
from opreg_flashinfer import library

Gate = Callable[[Tensor], Tensor]


def prepare(call: Call) -> Gate:
    module = library.flashinfer().activation
    module.get_act_and_mul_module(call.activation)
    gate: Gate = getattr(module, f"{call.activation}_and_mul")
    return gate


@registry.implement(
    "act_and_mul",
    backend="flashinfer",
    devices=["cuda"],
    dtypes=library.DTYPES,
    features=["strided", "many_strides"],
    graph_safe=True,
    symbolic=True,
    declines=lambda call: library.declines_size(call, "x"),
    prepare=prepare,
)
def act_and_mul(gate: Gate, x: Tensor, activation: str = "silu") -> Tensor:
    shape = *x.shape[:-1], x.shape[-1] // 2
    return gate(library.as_matrix(x)).view(shape) if x.numel() else x.new_empty(shape)
