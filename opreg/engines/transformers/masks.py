"""The mask that a model gets from transformers under opreg: the one that it gets under `eager`.

Models slice their mask, add to it, and hand it to attention of their own. So it has eager's values and dtype, and it is
None only where eager's is. The usual masks follow from a rule and the padding. They are made only if the model computes
with them.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import masking_utils

UNLIMITED = 2**40  # further than any key


@dataclass(frozen=True)
class Band:
    """A query at position p sees the keys from p - before to p + after."""

    before: int
    after: int


class LazyMask(Tensor):
    """An additive mask [B, 1, queries, keys] that takes no memory until one of torch's operators reads it."""

    band: Band
    arguments: dict[str, Any]  # those of `eager_mask`
    dense: Tensor | None

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def of(band: Band, arguments: dict[str, Any]) -> "LazyMask":
        shape = arguments["batch_size"], 1, arguments["q_length"], arguments["kv_length"]
        mask = Tensor._make_wrapper_subclass(LazyMask, shape, dtype=arguments["dtype"], device=arguments["device"])
        mask.band = band
        mask.arguments = arguments
        mask.dense = None
        return mask

    def materialize(self) -> Tensor:
        if self.dense is None:
            with torch.inference_mode(False):
                self.dense = masking_utils.eager_mask(**self.arguments).contiguous()
        return self.dense

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(LazyMask, LazyMask.materialize, (args, kwargs or {}))
        return operator(*args, **kwargs)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def make_mask(**given: Any) -> Tensor | None:
    """opreg's entry in transformers' AttentionMaskInterface."""
    defaults = {"q_offset": 0, "kv_offset": 0, "attention_mask": None, "dtype": torch.float32, "device": "cpu"}
    arguments: dict[str, Any] = defaults | given
    band = _band(arguments)
    padding = arguments["attention_mask"]
    is_usual_padding = padding is None or (
        padding.shape[:-1] == (arguments["batch_size"],) and padding.dtype == torch.bool
    )
    # A static cache's decode step is the input of a compiled graph, and its one row is small.
    is_static_decode = arguments["q_length"] == 1 and not arguments.get("allow_is_causal_skip", True)
    # Outside inference mode a tensor has a version, which tells whether a mask that was read has changed since.
    with torch.inference_mode(False):
        if band is None or is_static_decode or not is_usual_padding or torch._C._get_tracing_state():
            return masking_utils.eager_mask(**arguments)
        one_row: dict[str, Any] = arguments | {"q_length": 1}
        if arguments.get("allow_is_bidirectional_skip") and masking_utils.eager_mask(**one_row) is None:
            return None
        # These are copied because a static cache advances its offset in place, before the first layer attends.
        copies = {name: value.clone() for name, value in arguments.items() if isinstance(value, Tensor)}
        return LazyMask.of(band, arguments | copies)


def renewed(mask: Any) -> Any:
    """A caller's 4-D mask as a new tensor with a version, so that each forward pass reads it exactly once.

    The caller may have changed it in a way that its version does not show, through NumPy or under inference mode.
    """
    if torch.compiler.is_compiling() or type(mask) is not Tensor or mask.dim() != 4 or mask.requires_grad:
        return mask
    with torch.inference_mode(False):
        return mask.clone() if mask.is_inference() else mask.detach()


def _band(arguments: dict[str, Any]) -> Band | None:
    """The band that the mask function is, if it is one of transformers' own four with nothing laid over it."""
    function = arguments.get("mask_function", masking_utils.causal_mask_function)
    if function is masking_utils.causal_mask_function:
        return Band(UNLIMITED, 0)
    if function is masking_utils.bidirectional_mask_function:
        return Band(UNLIMITED, UNLIMITED)
    size = arguments.get("local_size")
    if isinstance(size, int) and 0 < size < UNLIMITED:
        if _is_same(function, masking_utils.sliding_window_causal_mask_function(size)):
            return Band(size - 1, 0)
        if _is_same(function, masking_utils.sliding_window_bidirectional_mask_function(size)):
            return Band(size, size)
    return None


def _is_same(given: Any, known: Any) -> bool:
    """Whether two closures run the same code on the same integers and closures."""
    if type(given) is not type(known):
        return False
    if isinstance(known, tuple):
        return len(given) == len(known) and all(map(_is_same, given, known))
    if isinstance(known, int):
        return bool(given == known)
    captured = (tuple(cell.cell_contents for cell in function.__closure__ or ()) for function in (given, known))
    return given.__code__ is known.__code__ and _is_same(*captured)
