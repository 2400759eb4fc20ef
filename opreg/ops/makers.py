"""What the parity cases of all families share.

A module of cases has one maker of ordinary calls, whose keywords are the things that vary. A case either passes
it keywords, or edits what it returns.
"""

from collections.abc import Callable

from torch import Tensor

from opreg.core.call import map_tensors
from opreg.core.inputs import Inputs
from opreg.core.spec import Arguments

Maker = Callable[[Inputs], Arguments]


def misaligned(make: Maker) -> Maker:
    """The call with every tensor one element past an aligned address."""
    return lambda inputs: map_tensors(inputs.misaligned, make(inputs))


def spread(make: Maker) -> Maker:
    """The call with a gap after every element of every tensor."""
    return lambda inputs: map_tensors(inputs.spread, make(inputs))


def fused(inputs: Inputs, tokens: int, head_size: int, *heads: int) -> tuple[Tensor, ...]:
    """Views [T, H, D] of one projection's output, one for each number in `heads`."""
    return inputs.normal(tokens, sum(heads), head_size).split_with_sizes(heads, dim=1)
