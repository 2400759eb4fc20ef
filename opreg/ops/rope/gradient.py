"""The backward pass of `rope` and `mrope`."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from opreg.core.spec import Arguments


def of_rotation(
    rotate: Callable[..., Any], arguments: Arguments, gradients: Mapping[str, Tensor]
) -> tuple[Tensor, Tensor | None]:
    """The inverse rotation: the same kernel, on a table of the call's own rows with their sines negated."""
    positions, table = arguments["positions"], arguments["cos_sin_cache"]
    safe = positions.clamp(0, len(table) - 1)
    rows = table[safe.flatten()] if positions.numel() else table[:1].clone()
    rows[:, table.shape[1] // 2 :].neg_()
    own_rows = torch.arange(positions.numel(), device=positions.device).view(positions.shape)
    inverse = {"positions": own_rows.where(safe == positions, -1), "cos_sin_cache": rows}
    given = {name: gradient for name, gradient in gradients.items() if arguments[name] is not None}
    result: tuple[Tensor, Tensor | None] = rotate(**arguments | inverse | given)
    return result
