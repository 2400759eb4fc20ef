"""Preparing a model's call for the sequences that it packs into its rows, or refusing it.

The outermost model that is given the text finds the sequences, and its language model inherits them. They reach the
layers inside the mask. Where the caller or the model makes the mask, they reach the attention as a keyword.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from transformers import Cache, PreTrainedModel

from opreg.engines.transformers.call import ModelCall
from opreg.engines.transformers.language_model import LanguageModel, language_model
from opreg.engines.transformers.refusal import guarded, is_readable
from opreg.engines.transformers.sequences import (
    BOUNDS,
    Sequences,
    checked_bounds,
    find_sequences,
    has_own_mask,
    may_restart,
    real_tokens,
)

KEYWORD = "opreg_packing"  # goes wherever the bounds go, and says that a model has read them
PACKED_CACHE = (
    f"this cache holds sequences that were packed by {BOUNDS} or position_ids, and new tokens would see them all; "
    "give each sequence a row of its own, or say in a 4-D mask what each token sees"
)


@dataclass
class Packing:
    sequences: Sequences
    text_config: type
    first_position: int
    tokens: Tensor  # as the call has them
    bounds: Any  # likewise. None if it has only positions
    has_own_mask: bool
    has_cross_attention: bool
    recurrent_calls_due: int = 0  # that have yet to keep the sequences apart
    no_padding: Tensor | None = None  # the mask that stands in where the call has none
    is_in_mask: bool = False
    is_in_attention: bool = False  # or left to a sub-model that was given other bounds


def prepare_packing(call: ModelCall, inherited: Packing | None) -> Packing | None:
    """The packing that holds during `call`, whose arguments are completed for it."""
    model, name = call.model, call.tokens_name()
    packing = inherited or call.keywords.get(KEYWORD)
    if packing is not None and name is not None and _is_other_text(call, name, packing):
        packing.is_in_attention |= call.get(BOUNDS) is not None
        call.keywords.pop(KEYWORD, None)
        packing = None
    if packing is None and name is not None:
        packing = _find_packing(call, name)
    is_read = name is not None or model.main_input_name != "input_ids"
    if model.opreg_takes_any and (packing is not None or (is_read and call.get(BOUNDS) is not None)):
        call.keywords[KEYWORD] = packing
    if packing is not None and name is not None and type(model.config.get_text_config()) is packing.text_config:
        _give_positions(call, name, packing)
        if call.get("position_ids") is not None:
            _give_mask(call, name, packing)
    return packing


def _is_other_text(call: ModelCall, name: str, packing: Packing) -> bool:
    """A subclass may call its language model with bounds of its own, or once more on other tokens."""
    if type(call.model.config.get_text_config()) is not packing.text_config:
        return False
    if call.get(BOUNDS) is not None:
        return call.get(BOUNDS) is not packing.bounds
    return name == "input_ids" and KEYWORD not in call.keywords and call.get(name) is not packing.tokens


def _find_packing(call: ModelCall, name: str) -> Packing | None:
    model, tokens, mask = call.model, call.get(name), call.get("attention_mask")
    bounds, positions = None if KEYWORD in call.keywords else call.get(BOUNDS), call.get("position_ids")
    if not tokens.numel() or (bounds is None and (tokens.shape[1] == 1 or not may_restart(positions))):
        return None
    cached, at_gaps = call.cached_tokens(), bounds is None and mask is None and not call.keeps_cache()
    sequences, faults = find_sequences(tokens, bounds, positions, mask, cached, at_gaps=at_gaps)
    if sequences is None and not faults:
        return None
    text, is_encoder_decoder = language_model(model), model.config.is_encoder_decoder
    if positions is not None and (is_encoder_decoder or not text.is_causal()):
        # An encoder's positions may restart within one input, such as a pair of sentences.
        sequences, faults = find_sequences(tokens, bounds, None, mask, cached)
    delta_layers = text.delta_layers()
    if sequences is not None and (reason := _why_inseparable(model, text, delta_layers, sequences)):
        faults[_cannot_separate(model, reason)], sequences = sequences.restarts, None
    if sequences is not None and bounds is None and call.cache() is not None and not is_readable(sequences.restarts):
        # A mark on the caller's cache would put a check into each later step of a compiled `generate`.
        reason = f"a graph that fills a given cache needs {BOUNDS} for that"
        faults[_cannot_separate(model, reason)], sequences = sequences.restarts, None
    if sequences is not None and bounds is not None and "embeds" in name:  # prompt tuning puts tokens in front
        last = checked_bounds(bounds).to(tokens.device)[-1]
        is_left_out = torch.arange(sequences.restarts.numel(), device=tokens.device) >= last
        message = f"{BOUNDS} ends before {name} does; count every token, also those that a wrapper adds"
        faults[message] = is_left_out & real_tokens(tokens, mask, cached).flatten() & sequences.restarts.any()
    call.set(name, guarded(tokens, faults))
    if sequences is None:
        return None
    has_cross_attention = call.get("encoder_hidden_states") is not None
    first = text.first_position() if positions is None else 0
    facts = has_own_mask(mask), has_cross_attention, 2 * len(delta_layers)
    return Packing(sequences, type(text.config), first, call.get(name), bounds, *facts)


def _why_inseparable(
    model: Any, text: LanguageModel, delta_layers: list[nn.Module], sequences: Sequences
) -> str | None:
    if mixer := "cross attention" if model.config.is_encoder_decoder else text.token_mixer(delta_layers):
        return f"its {mixer} could carry one into the next"
    if delta_layers and torch.is_grad_enabled() and any(each.requires_grad for each in model.parameters()):
        return "opreg's delta rule has no gradient, so it needs torch.no_grad()"
    if delta_layers and sequences.cu_seqlens is None:
        return f"in a graph, its recurrent layers need {BOUNDS} and no attention_mask"
    return None


def _cannot_separate(model: nn.Module, reason: str) -> str:
    return (
        f"{type(model).__name__} cannot keep apart sequences that are packed by {BOUNDS} or position_ids: {reason}; "
        "give each sequence a row of its own"
    )


def _give_positions(call: ModelCall, name: str, packing: Packing) -> None:
    """To the innermost language model. One further out may work out positions of its own, as for M-RoPE."""
    model, tokens, restarts = call.model, call.get(name), packing.sequences.restarts
    inner = (module for module in model.modules() if isinstance(module, PreTrainedModel) and module is not model)
    if any(type(part.config) is packing.text_config for part in inner):
        return
    reason = None
    if tokens.shape[:2] != restarts.shape:
        reason = "its language model is given other tokens than the call"
    elif not model.opreg_takes_positions:
        reason = "it takes no position_ids, and counts positions from the start of the row"
    if reason is not None:
        call.set(name, guarded(tokens, {_cannot_separate(model, reason): restarts}))
    elif call.get("position_ids") is None:
        positions = packing.sequences.positions() + call.cached_tokens() + packing.first_position
        call.set("position_ids", positions.to(tokens.device))


def _give_mask(call: ModelCall, name: str, packing: Packing) -> None:
    """Given one, transformers does not look for the sequences itself, which is slow and misplaces Gemma 3's images."""
    if "attention_mask" in call.model.opreg_names and call.get("attention_mask") is None and call.cache() is None:
        packing.no_padding = torch.ones_like(packing.sequences.restarts, device=call.get(name).device)
        call.set("attention_mask", packing.no_padding)


def check_separated(model: nn.Module, packing: Packing, output: Any) -> Any:
    """`output`, unless the sequences reached neither a mask nor an attention, or missed a recurrent layer."""
    if not packing.is_in_mask and not packing.is_in_attention:
        reason = f"it does not hand {BOUNDS} to its attention, and its mask is not made by transformers"
    elif packing.recurrent_calls_due:
        reason = "its recurrent layers ran code of their own, as they do for a gradient"
    else:
        return output
    return guarded(output, {_cannot_separate(model, reason): packing.sequences.restarts})


def mark_caches(call: ModelCall, packing: Packing, output: Any) -> None:
    """For `check_cache`."""
    restarts = packing.sequences.restarts
    for cache in (call.cache(), *tree_leaves(output, is_leaf=lambda each: isinstance(each, Cache))):
        if isinstance(cache, Cache):
            cache.opreg_is_packed = restarts.any()  # type: ignore[attr-defined]


def check_cache(call: ModelCall) -> None:
    """Refuse to go on from a cache that a packed call has filled, unless it has been emptied since."""
    cache: Any = call.cache()
    is_packed = getattr(cache, "opreg_is_packed", None)
    if is_packed is None or (name := call.tokens_name()) is None:
        return
    cache.opreg_is_packed = is_packed = is_packed & (call.cached_tokens() > 0)
    if is_readable(is_packed) and not is_packed:
        del cache.opreg_is_packed
    elif not has_own_mask(call.get("attention_mask")):
        call.set(name, guarded(call.get(name), {PACKED_CACHE: is_packed}))


def check_receipt(*_: Any) -> None:
    """The pickles of 0.2.0 name this hook. `adapter` removes it before it runs."""
