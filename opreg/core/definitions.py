"""Defining a function as an operator under `torch.ops.opreg`."""

from collections.abc import Callable
from itertools import count
from typing import Any

import torch
from torch import Tensor

from opreg.core.call import as_tuple

LIBRARY = torch.library.Library("opreg", "FRAGMENT")


def define(name: str, parameters: str, results: int | None, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """With `results` None, it returns a list."""
    returns = "Tensor[]" if results is None else f"({', '.join(['Tensor'] * results)})"
    names = (name.replace("-", "_") + (f"_{serial}" if serial else "") for serial in count())
    free = next(name for name in names if not hasattr(torch.ops.opreg, name))
    LIBRARY.define(f"{free}({parameters}) -> {returns}", tags=[torch.Tag.pt2_compliant_tag])
    LIBRARY.impl(free, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"opreg::{free}", fake, lib=LIBRARY)
    return getattr(torch.ops.opreg, free).default


def padded(results: Any, number: int, like: Tensor) -> Any:
    """torch wants the same number of tensors from every call, so those that are missing become empty."""
    given = (*as_tuple(results), *[None] * number)[:number]
    tensors = tuple(like.new_empty(0) if result is None else result.contiguous() for result in given)
    return tensors if number > 1 else tensors[0] if number else None
