"""The mask that a model gets from transformers under opreg: the one that it gets under `eager`.

Models slice their mask, add to it, and hand it to attention of their own. So it has eager's values and dtype, and it is
None only where eager's is. But it comes with its plan, and its values are made only if the model computes with them.
"""

from typing import Any, cast

import torch
from torch import Tensor
from transformers import masking_utils

from opreg.engines.transformers.lazy_mask import LazyMask
from opreg.engines.transformers.memo import remember
from opreg.engines.transformers.plan import Plan, Rule, plan_ranges
from opreg.engines.transformers.ranges import read_band, read_function
from opreg.engines.transformers.refusal import Refusal, is_readable
from opreg.runtime.transforms import is_recording

UNLIMITED = 2**40  # further than any key
DEFAULTS = {
    "q_offset": 0,
    "kv_offset": 0,
    "attention_mask": None,
    "allow_is_causal_skip": True,
    "dtype": torch.float32,
    "device": "cpu",
}


def make_mask(**given: Any) -> Tensor | None:
    """opreg's entry in transformers' AttentionMaskInterface."""
    arguments: dict[str, Any] = DEFAULTS | given
    batch, queries, keys = arguments["batch_size"], arguments["q_length"], arguments["kv_length"]
    one_row: dict[str, Any] = arguments | {"q_length": 1}
    if arguments.get("allow_is_bidirectional_skip") and masking_utils.eager_mask(**one_row) is None:
        return None
    if 0 in (batch, queries, keys):
        return masking_utils.eager_mask(**arguments)
    band = _band(arguments)
    if torch.compiler.is_compiling() or is_recording():
        if band is None:
            return masking_utils.eager_mask(**arguments)
        simple = {name: arguments[name] for name in (*DEFAULTS, "batch_size", "q_length", "kv_length")}
        return cast(Tensor, _traced_band(*band, simple))

    # Outside inference mode a tensor has a version, which tells whether a mask that was read has changed since.
    with torch.inference_mode(False):
        try:
            plan = plan_ranges(read_function(arguments)) if band is None else _plan_band(*band, arguments)
        except Refusal:  # the model may never attend with it
            return masking_utils.eager_mask(**arguments)
        empty = torch.empty(0, dtype=arguments["dtype"], device=arguments["device"])
        return LazyMask.of(plan, (batch, 1, queries, keys), empty)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _traced_band(before: int, after: int, arguments: dict[str, Any]) -> Tensor:
    """A plain tensor whose plan the trace knows. The compiler drops it unless the model computes with it."""
    shape = torch.Size([arguments["batch_size"], 1, arguments["q_length"], arguments["kv_length"]])
    plan = _plan_band(before, after, arguments)
    with torch.inference_mode(False):
        mask = plan.as_mask(shape, arguments["dtype"], arguments["device"])
    remember(mask, plan)
    return mask


def _plan_band(before: int, after: int, arguments: dict[str, Any]) -> Plan:
    """Most unpadded passes need only integers. A static cache's decode steps do not, so that they share one graph."""
    q_offset, kv_offset, padding = arguments["q_offset"], arguments["kv_offset"], arguments["attention_mask"]
    if not after and arguments["allow_is_causal_skip"] and not isinstance(q_offset + kv_offset, Tensor):
        end = kv_offset + arguments["kv_length"]
        ends_at_last_key = q_offset >= kv_offset and q_offset + arguments["q_length"] == end
        if ends_at_last_key and _hides_nothing(padding, end):
            return Plan(Rule(causal=True, window=None if before == UNLIMITED else before + 1))
    return plan_ranges(read_band(before, after, arguments))


def _hides_nothing(padding: Tensor | None, tokens: int) -> bool:
    return padding is None or (is_readable(padding) and padding.shape[1] >= tokens and bool(padding.all()))


def _band(arguments: dict[str, Any]) -> tuple[int, int] | None:
    """How far a query sees behind and ahead, if the mask function is one of transformers' own four and no more."""
    padding = arguments["attention_mask"]
    if padding is not None and (padding.shape[:-1] != (arguments["batch_size"],) or padding.dtype != torch.bool):
        return None
    function = arguments.get("mask_function", masking_utils.causal_mask_function)
    if function is masking_utils.causal_mask_function:
        return UNLIMITED, 0
    if function is masking_utils.bidirectional_mask_function:
        return UNLIMITED, UNLIMITED
    size = arguments.get("local_size")
    if not isinstance(size, int) or not 0 < size < UNLIMITED:
        return None
    if torch.compiler.is_dynamo_compiling():
        # Dynamo cannot look into a closure. transformers allows the skip only for a bare causal window or bare chunks.
        config = arguments.get("config")
        is_window = getattr(config, "sliding_window", None) == size != getattr(config, "attention_chunk_size", None)
        return (size - 1, 0) if is_window and arguments["allow_is_causal_skip"] else None
    if _is_same(function, masking_utils.sliding_window_causal_mask_function(size)):
        return size - 1, 0
    if _is_same(function, masking_utils.sliding_window_bidirectional_mask_function(size)):
        return size, size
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
