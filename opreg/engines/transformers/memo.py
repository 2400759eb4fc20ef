"""Finding the plan of the mask that a layer is given, so that each mask is read once in a pass."""

import weakref
from typing import Any, cast

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils.weak import WeakIdKeyDictionary

from opreg.core.validation import is_plain
from opreg.engines.transformers import scope
from opreg.engines.transformers.lazy_mask import LazyMask
from opreg.engines.transformers.plan import Plan, plan_ranges
from opreg.engines.transformers.ranges import read_dense
from opreg.engines.transformers.refusal import Refusal, is_readable

Shape = tuple[int, int, int]  # B, queries, keys

# For a mask's base tensor: its version, the pass that read it, and for each use the plan or the cause of its refusal.
_known: WeakIdKeyDictionary = WeakIdKeyDictionary()
OURS = "ours"  # in place of a pass, for a mask that only a graph holds


def plan_of(mask: Tensor, shape: Shape) -> Plan:
    """`mask` is read only if no earlier layer of this pass has read it in its present state."""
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
    _known[mask] = mask._version, OURS, {_use(mask, (mask.shape[0], mask.shape[2], mask.shape[3])): plan}


def broadcast(mask: Tensor, shape: Shape) -> Tensor:
    """The mask as [B, queries, keys], as adding it to the scores would stretch it."""
    return mask[(None,) * (4 - mask.dim())][:, 0, :, : shape[2]].expand(shape)


def _plans(mask: Tensor) -> dict[object, Plan | str]:
    if mask.is_inference():  # it has no version, so a change in place would go unnoticed
        return {}
    # Some models slice the mask anew in each layer. The slices share their base, and its version.
    base = mask if mask._base is None else mask._base
    # The version misses a write through NumPy or `.data`, so real values are trusted for one pass only.
    has_values = is_plain(mask) or (isinstance(mask, LazyMask) and is_plain(mask.empty))
    reader = scope.pass_id() if has_values else OURS
    version, last_reader, plans = _known.get(base, (None, None, {}))
    if version != mask._version or last_reader is None or last_reader not in (reader, OURS):
        _known[base] = mask._version, reader, (plans := {})
    return cast(dict[object, Plan | str], plans)


def _use(mask: Tensor, shape: Shape) -> object:
    """A plan serves one view of a mask, in one trace or in none. The sizes are text because symbols have no hash."""
    tracer = get_proxy_mode()
    sizes = str((mask.shape, mask.stride(), mask.storage_offset(), shape))
    return sizes, tracer and weakref.ref(tracer), is_readable(mask), torch.is_inference_mode_enabled()


def with_version(mask: Any) -> Any:
    """A caller's 4-D mask, copied if it was made under inference mode, so that the layers can share its plan."""
    if type(mask) is not Tensor or mask.dim() != 4 or not mask.is_inference():
        return mask
    with torch.inference_mode(False):
        return mask.clone()
