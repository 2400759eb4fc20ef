"""What the parity cases of all families share.

A module of cases has one maker of ordinary calls, whose keywords are the things that vary. A case either passes
it keywords, or edits what it returns.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from opreg.core.call import map_tensors
from opreg.core.inputs import Inputs
from opreg.core.spec import Arguments
from opreg.ops.workload import Workload

Maker = Callable[[Inputs], Arguments]


def misaligned(make: Maker) -> Maker:
    """The call with every tensor one element past an aligned address."""
    return lambda inputs: map_tensors(inputs.misaligned, make(inputs))


def spread(make: Maker) -> Maker:
    """The call with a gap after every element of every tensor, but for packed caches, which may have none."""
    return lambda inputs: map_tensors(lambda x: x if _is_packed(x) else inputs.spread(x), make(inputs))


def _is_packed(tensor: Tensor) -> bool:
    return tensor.dtype == torch.uint8 and tensor.ndim == 5


def projected(inputs: Inputs, model: Workload) -> tuple[Tensor, ...]:
    """A layer's query, key and value, as views [T, H, D] of one projection's output."""
    shapes = [(model.query_heads, model.head_size), *((model.kv_heads, size) for size in model.sizes)]
    widths = [heads * size for heads, size in shapes]
    parts = inputs.normal(model.tokens, sum(widths)).split_with_sizes(widths, dim=1)
    return tuple(part.unflatten(1, shape) for part, shape in zip(parts, shapes, strict=True))


def fused(inputs: Inputs, tokens: int, head_size: int, *heads: int) -> tuple[Tensor, ...]:
    """Views [T, H, D] of one projection's output, one for each number in `heads`."""
    return inputs.normal(tokens, sum(heads), head_size).split_with_sizes(heads, dim=1)
