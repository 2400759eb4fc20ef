"""The mask that a model gets from transformers under opreg: the one that it gets under `eager`.

Models slice their mask, add to it, and hand it to attention of their own. So it has eager's values and dtype, and it is
None only where eager's is. But it comes with its plan, and its values are made only if the model computes with them.
In a packed call it also keeps the sequences apart, so the bounds reach every layer that the mask reaches.
"""

from typing import Any, cast

import torch
from torch import Tensor
from transformers import masking_utils

from opreg.core.errors import InvalidInputError
from opreg.engines.transformers import scope
from opreg.engines.transformers.lazy_mask import LazyMask
from opreg.engines.transformers.memo import remember
from opreg.engines.transformers.plan import Plan, Rule, plan_ranges
from opreg.engines.transformers.ranges import read_band, read_function
from opreg.engines.transformers.refusal import Refusal, is_readable
from opreg.engines.transformers.separation import packing_of_mask
from opreg.engines.transformers.sequences import Sequences
from opreg.runtime.torch_ops.transforms import is_recording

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
    sequences = None
    if (packing := packing_of_mask(arguments)) is not None:
        sequences = packing.sequences
        if arguments["attention_mask"] is packing.no_padding:
            arguments["attention_mask"] = None
        arguments["allow_is_bidirectional_skip"] = False
    one_row: dict[str, Any] = arguments | {"q_length": 1}
    if arguments.get("allow_is_bidirectional_skip") and masking_utils.eager_mask(**one_row) is None:
        return None
    if 0 in (batch, queries, keys):
        return masking_utils.eager_mask(**arguments)
    band = _band(arguments)
    if band is None and sequences is not None:
        arguments["mask_function"] = _within_sequences(sequences, arguments)
    if torch.compiler.is_compiling() or is_recording():
        if band is None:
            return masking_utils.eager_mask(**arguments)
        simple = {name: arguments[name] for name in (*DEFAULTS, "batch_size", "q_length", "kv_length")}
        return cast(Tensor, _traced_band(*band, simple, *(sequences or ())))

    # Outside inference mode a tensor has a version, which tells whether a mask that was read has changed since.
    with torch.inference_mode(False):
        try:
            plan = plan_ranges(read_function(arguments)) if band is None else _plan_band(*band, arguments, sequences)
        except Refusal:  # the model may never attend with it
            return masking_utils.eager_mask(**arguments)
        empty = torch.empty(0, dtype=arguments["dtype"], device=arguments["device"])
        return LazyMask.of(plan, (batch, 1, queries, keys), empty, is_private=scope.current() is not None)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _traced_band(before: int, after: int, arguments: dict[str, Any], *sequences: Any) -> Tensor:
    """A plain tensor whose plan the trace knows. The compiler drops it unless the model computes with it."""
    shape = torch.Size([arguments["batch_size"], 1, arguments["q_length"], arguments["kv_length"]])
    plan = _plan_band(before, after, arguments, Sequences(*sequences) if sequences else None)
    with torch.inference_mode(False):
        mask = plan.as_mask(shape, arguments["dtype"], arguments["device"])
    remember(mask, plan)
    return mask


def _plan_band(before: int, after: int, arguments: dict[str, Any], sequences: Sequences | None) -> Plan:
    """Most unpadded passes need only integers. A static cache's decode steps do not, so that they share one graph."""
    q_offset, kv_offset, padding = arguments["q_offset"], arguments["kv_offset"], arguments["attention_mask"]
    plan = None
    if not after and arguments["allow_is_causal_skip"] and not isinstance(q_offset + kv_offset, Tensor):
        end = kv_offset + arguments["kv_length"]
        ends_at_last_key = q_offset >= kv_offset and q_offset + arguments["q_length"] == end
        if ends_at_last_key and _hides_nothing(padding, end):
            plan = Plan(Rule(causal=True, window=None if before == UNLIMITED else before + 1))
    elif sequences is not None and after == UNLIMITED and padding is None:
        plan = Plan(Rule(causal=False))
    plan = plan or plan_ranges(read_band(before, after, arguments))
    return plan if sequences is None else plan.separating(sequences, arguments["kv_length"])


def _within_sequences(sequences: Sequences, arguments: dict[str, Any]) -> Any:
    """The mask function, with the sequences kept apart and each one's chunks counted from its own start."""
    firsts: Tensor = sequences.first().to(arguments["device"])
    padding = arguments["attention_mask"]
    function, size = arguments.get("mask_function", masking_utils.causal_mask_function), arguments.get("local_size")

    def first(row: Tensor, token: Tensor) -> Tensor:
        return firsts[row, token.clamp(max=firsts.shape[1] - 1)]  # a static cache has more keys

    if size is not None and size == getattr(arguments.get("config"), "attention_chunk_size", None):
        if arguments.get("use_vmap"):
            raise InvalidInputError("opreg cannot count the chunks of an overlaid mask by cu_seq_lens_q; pad instead")
        left_padding = firsts[:, 0] if padding is None else (padding.cumsum(dim=1) == 0).sum(dim=1)

        def function(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            origin = first(row, query).maximum(left_padding[row])
            return cast(Tensor, (key <= query) & ((key - origin) // size == (query - origin) // size))

    return masking_utils.and_masks(function, lambda row, head, query, key: first(row, query) == first(row, key))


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
