"""Finding the plan of the mask that a layer is given, so that each mask is read once for all layers."""

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils.weak import WeakIdKeyDictionary

from opreg.engines.transformers.lazy_mask import LazyMask
from opreg.engines.transformers.plan import Plan, plan_ranges
from opreg.engines.transformers.ranges import read_dense
from opreg.engines.transformers.refusal import Refusal, is_readable

Shape = tuple[int, int, int]  # B, queries, keys

# For a mask's base tensor: its version, and for each use of it the plan or the cause of its refusal.
_known: WeakIdKeyDictionary = WeakIdKeyDictionary()


def plan_of(mask: Tensor, shape: Shape) -> Plan:
    """`mask` is read only if no earlier layer has read it in its present state."""
    if isinstance(mask, LazyMask) and mask.is_unchanged and mask.shape == (shape[0], 1, *shape[1:]):
        return mask.plan
    plans, use = _plans(mask), _use(mask, shape)
    if use not in plans:
        try:
            plans[use] = plan_ranges(read_dense(broadcast(mask, shape)))
        except Refusal as refusal:
            plans[use] = refusal.args[0]
    if isinstance(plan := plans[use], str):
        raise Refusal(plan)
    return plan


def remember(mask: Tensor, plan: Plan) -> None:
    """For a plain mask [B, 1, queries, keys] that was made from `plan`, so that no layer reads it."""
    _plans(mask)[_use(mask, (mask.shape[0], mask.shape[2], mask.shape[3]))] = plan


def broadcast(mask: Tensor, shape: Shape) -> Tensor:
    """The mask as [B, queries, keys], as adding it to the scores would stretch it."""
    return mask[(None,) * (4 - mask.dim())][:, 0, :, : shape[2]].expand(shape)


def _plans(mask: Tensor) -> dict[object, Plan | str]:
    if mask.is_inference():  # it has no version, so a change in place would go unnoticed
        return {}
    # Some models slice the mask anew in each layer. The slices share their base, and its version.
    base = mask if mask._base is None else mask._base
    if base not in _known or _known[base][0] != mask._version:
        _known[base] = mask._version, {}
    plans: dict[object, Plan | str] = _known[base][1]
    return plans


def _use(mask: Tensor, shape: Shape) -> object:
    """A plan serves one view of a mask, in one trace or in none. The sizes are text because symbols have no hash."""
    tracer = get_proxy_mode()
    sizes = str((mask.shape, mask.stride(), mask.storage_offset(), shape))
    return sizes, tracer and weakref.ref(tracer), is_readable(mask), torch.is_inference_mode_enabled()


def renewed(mask: Any) -> Any:
    """A caller's 4-D mask as a new tensor with a version, so that each forward pass reads it exactly once.

    The caller may have changed it in a way that its version does not show, through NumPy or under inference mode.
    """
    if torch.compiler.is_compiling() or type(mask) is not Tensor or mask.dim() != 4 or mask.requires_grad:
        return mask
    with torch.inference_mode(False):
        return mask.clone() if mask.is_inference() else mask.detach()
