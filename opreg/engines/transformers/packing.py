"""Sequences that the caller packs into rows with `cu_seq_lens_q`. Only the attention keeps them apart."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from opreg.core.errors import InvalidInputError

BOUNDS = "cu_seq_lens_q"
RECEIPT = "opreg_receipt"  # a model that hands the bounds down to its attention hands this down too


@dataclass
class Receipt:
    """Whether any attention of this forward pass was given the bounds."""

    has_only_positions: bool  # and no mask, so that transformers finds the sequences by itself unless it keeps a cache
    has_arrived: bool = False


def sequence_bounds(module: nn.Module, given: dict[str, Any]) -> Tensor | None:
    """They count tokens of text, so another tower that is handed them ignores them."""
    if given.get(BOUNDS) is None:
        return None
    config = getattr(module, "config", None)
    if not hasattr(config, "vocab_size") or getattr(config, "is_encoder_decoder", False):
        return None
    if RECEIPT in given:
        given[RECEIPT].has_arrived = True
    return torch.as_tensor(given[BOUNDS])


def is_packed(bounds: Tensor | None, rows: int) -> bool:
    """With as many sequences as rows, the bounds may only be the rows' lengths without their padding or cache."""
    return bounds is not None and len(bounds) != rows + 1


def packing_keywords(args: tuple[Any, ...], given: dict[str, Any]) -> dict[str, Any]:
    """What to add to a model's call for `check_receipt`. A compiled graph cannot carry it through a checkpoint."""
    if given.get(BOUNDS) is None or torch.compiler.is_compiling():
        return {}
    tokens = next((x for x in (*args[:1], *map(given.get, ("input_ids", "inputs_embeds"))) if x is not None), None)
    if tokens is not None and not is_packed(given[BOUNDS], len(tokens)):
        return {}
    return {RECEIPT: Receipt(given.get("position_ids") is not None and given.get("attention_mask") is None)}


def check_receipt(model: nn.Module, args: tuple[Any, ...], keywords: dict[str, Any], output: Any) -> None:
    """A forward hook. Some models, such as StableLM, take any keyword and hand none down."""
    if RECEIPT not in keywords or keywords[RECEIPT].has_arrived:
        return
    if not keywords[RECEIPT].has_only_positions or getattr(output, "past_key_values", None) is not None:
        raise InvalidInputError(
            f"{type(model).__name__} does not hand {BOUNDS} to its attention, so the packed sequences saw each other; "
            "pass position_ids that restart, with use_cache=False and no attention_mask"
        )
