"""`act_and_mul` and its backward pass. Their options are compiled in."""

from functools import partial

from torch import Tensor

from opreg import Call
from opreg_triton import claims
from opreg_triton.rows import RowKernel
from opreg_triton.views import rows_of

WIDEST = 1024  # of a tile. Most models' widths are multiples of it, or nearly.

implement = partial(claims.implement, features=["strided"])


def _prepare(name: str, call: Call) -> RowKernel:
    size = int(call.x.shape[-1]) // 2
    options = {name: call.arguments[name] for name in ("activation", "limit", "alpha", "up_offset", "interleaved")}
    return RowKernel(call.device, name, size, call.x.ndim - 1, WIDEST, **options)


@implement("act_and_mul", prepare=partial(_prepare, "gate"))
def act_and_mul(
    kernel: RowKernel,
    x: Tensor,
    activation: str = "silu",
    *,
    out: Tensor | None = None,
    limit: float | None = None,
    alpha: float = 1.0,
    up_offset: float = 0.0,
    interleaved: bool = False,
) -> Tensor:
    rows = x.shape[:-1]
    if out is None:
        out = x.new_empty((*rows, kernel.traits.size))
    kernel.launch(kernel.count_tiles(rows) * kernel.tiles_per_row, rows, (rows_of(x), rows_of(out)))
    return out


@implement("act_and_mul_backward", prepare=partial(_prepare, "gate_backward"))
def act_and_mul_backward(
    kernel: RowKernel,
    x: Tensor,
    grad_output: Tensor,
    activation: str = "silu",
    *,
    limit: float | None = None,
    alpha: float = 1.0,
    up_offset: float = 0.0,
    interleaved: bool = False,
) -> Tensor:
    rows = x.shape[:-1]
    grad_x = x.new_empty(x.shape)
    arguments = (rows_of(x), rows_of(grad_output), rows_of(grad_x))
    kernel.launch(kernel.count_tiles(rows) * kernel.tiles_per_row, rows, arguments)
    return grad_x
