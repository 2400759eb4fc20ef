"""What a layer asks of its attention, judged by what its own `eager_attention_forward` would do with the arguments."""

import inspect
import sys
from collections.abc import Callable
from functools import cache
from typing import Any, TypedDict

import torch
from torch import Tensor, nn

# Some models give these in place of what they would have put into eager's mask.
INSTEAD_OF_A_MASK = ("indices", "block_indices", "cache")
UNSUPPORTED = (*INSTEAD_OF_A_MASK, "position_bias", "head_mask", "output_attentions")
# The arguments of eager functions that are dealt with. Any other that one names is refused if it is given.
UNDERSTOOD = ("scaling", "dropout", "softcap", "s_aux", "sliding_window", "is_causal")


class Scoring(TypedDict):
    scale: float | None
    soft_cap: float | None
    sinks: Tensor | None


def lacks(module: nn.Module, query: Tensor, key: Tensor, mask: Tensor | None, given: dict[str, Any]) -> str | None:
    """What opreg's attention lacks for this call, as far as that shows without reading the mask."""
    for name in (*UNSUPPORTED, *(_eager_arguments(module) or ())):
        if name not in UNDERSTOOD and (isinstance(given.get(name), Tensor) or given.get(name)):
            return name
    if module.training and given.get("dropout"):
        return "dropout"
    if query.dim() != 4 or key.dim() != 4:
        return f"batch of batches, and {type(module).__name__} has a query of {query.dim()} dimensions"
    if mask is None:
        return None
    if not isinstance(mask, Tensor):
        return f"use for a mask that is a {type(mask).__name__}"
    if mask.requires_grad and torch.is_grad_enabled():
        return "bias, and this mask is one that is being trained"
    if mask.dim() > 4 or (mask.dim() > 2 and mask.shape[-3] != 1):
        return "mask for each head; it needs one mask for all heads, [B, 1, T, keys]"
    return None


def scoring(module: nn.Module, given: dict[str, Any]) -> Scoring:
    """The options of `attention` that do what the module's eager function does with the arguments `given`."""
    named = _eager_arguments(module)
    # A model hands its caller's keywords down to here, and eager ignores those that it does not know.
    has_cap = named is None or "softcap" in named
    has_sinks = named is None or "s_aux" in named or hasattr(module, "sinks")
    sinks = given.get("s_aux") if has_sinks else None
    return {
        "scale": given.get("scaling"),
        "soft_cap": given.get("softcap") if has_cap else None,
        "sinks": None if sinks is None else sinks.float(),
    }


def eager_function(module: nn.Module) -> Callable[..., Any] | None:
    """The eager function that the module's `forward` refers to."""
    found = _eager(type(module))
    return None if found is None else getattr(sys.modules[found[0]], found[1])


def _eager_arguments(module: nn.Module) -> tuple[str, ...] | None:
    found = _eager(type(module))
    return None if found is None else found[2]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]  # which takes no cached function
def _eager(module_class: type) -> tuple[str, str, tuple[str, ...]] | None:
    return _find_eager(module_class)


@cache
def _find_eager(module_class: type) -> tuple[str, str, tuple[str, ...]] | None:
    """The Python module that has the function, its name there, and what it takes after the mask."""
    for base in module_class.__mro__:
        forward = inspect.unwrap(vars(base).get("forward", object))
        for name in forward.__code__.co_names if inspect.isfunction(forward) else ():
            if name.endswith("eager_attention_forward") and name in forward.__globals__:
                arguments = tuple(inspect.signature(forward.__globals__[name]).parameters)[5:]
                return forward.__globals__["__name__"], name, arguments
    return None
