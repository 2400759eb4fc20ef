"""What a packed call means to each mask and to each attention."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import masking_utils

from opreg.engines.transformers import scope
from opreg.engines.transformers.packing import KEYWORD, Packing
from opreg.engines.transformers.refusal import guarded
from opreg.engines.transformers.sequences import BOUNDS, FILLED_CACHE, Faults, Sequences, find_sequences


def packing_of_mask(arguments: dict[str, Any]) -> Packing | None:
    """The packing that a mask must keep apart, if it is for the text's attention to itself."""
    call = scope.current()
    if call is None or (packing := call.packing) is None or packing.has_own_mask:
        return None
    config, shape = arguments.get("config"), (arguments["batch_size"], arguments["q_length"])
    if config is None or type(config.get_text_config()) is not packing.text_config:
        return None
    is_bidirectional = arguments.get("mask_function") is masking_utils.bidirectional_mask_function
    if shape != packing.sequences.restarts.shape or (is_bidirectional and packing.has_cross_attention):
        return None
    packing.is_in_mask = True
    return packing


def sequences_to_separate(
    module: nn.Module, query: Tensor, key: Tensor, mask: Tensor | None, given: dict[str, Any]
) -> tuple[Tensor, Sequences | None]:
    """The query [B, H, T, D], behind any check of the bounds, and the sequences that the mask leaves together."""
    packing = given.get(KEYWORD)
    if (packing is None and given.get(BOUNDS) is None) or (packing is not None and packing.is_in_mask):
        return query, None
    config = getattr(module, "config", None)
    if getattr(module, "is_cross_attention", False) or "CrossAttention" in type(module).__name__:
        return query, None
    faults: Faults = {}
    if packing is not None and type(config) is packing.text_config:
        packing.is_in_attention, sequences = True, packing.sequences
    elif KEYWORD not in given and hasattr(config, "vocab_size"):  # a layer that is called on its own
        sequences, faults = find_sequences(query[:, 0], given[BOUNDS], None, mask, key.shape[2] - query.shape[2])
    else:
        return query, None
    if sequences is not None and query.shape[2] != key.shape[2]:
        faults, sequences = {FILLED_CACHE: sequences.restarts}, None
    return guarded(query, faults), sequences


def with_own_temperature(module: Any, query: Tensor, given: dict[str, Any]) -> Tensor:
    """Llama 4 scales a query [B, H, T, D] by its index in the row. This makes that the index in its sequence."""
    if given.get(KEYWORD) is None or not getattr(module, "attn_temperature_tuning", False) or module.use_rope:
        return query
    own, in_row = (
        ((index.to(query.device) + 1.0) / module.floor_scale).floor().log1p() * module.attn_scale + 1
        for index in (given[KEYWORD].sequences.positions(), torch.arange(query.shape[2], device=query.device))
    )
    ratio: Tensor = own / in_row
    return (query * ratio[:, None, :, None]).to(query.dtype)
