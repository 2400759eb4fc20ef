"""When the attention of a padding token may be skipped: only if no real token can depend on it.

That is so in a plain decoder, where tokens meet only in causal attention, unless the caller reads the logits of a
padding token. `generate` does after right padding, and a loss does after left padding.
"""

import inspect
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from opreg.engines.transformers.call import ModelCall
from opreg.engines.transformers.language_model import language_model

# A model hands this keyword down to its attention: (the decoder's config, how many of the last tokens are read).
KEYWORD = "opreg_padding"


def is_plain_decoder(model: PreTrainedModel) -> bool:
    """Whether `model` returns one result for each token, and mixes its tokens by attention alone."""
    config = model.config.get_text_config()
    decoders = [part for part in model.modules() if isinstance(part, PreTrainedModel) and part.config is config]
    return (
        # transformers' own FlashAttention path gives padding 0, and the second flag says that keywords are handed down.
        model._supports_flash_attn
        and model._supports_attention_backend
        and not model.config.is_encoder_decoder
        and hasattr(config, "use_cache")
        and (model.base_model is model or "logits_to_keep" in inspect.signature(model.forward).parameters)
        and bool(decoders)
        and all(type(part).forward.__module__.startswith("transformers.") for part in (model, *decoders))
        and language_model(model).token_mixer() is None
    )


def padding_keywords(call: ModelCall) -> dict[str, Any]:
    """What to add to a plain decoder's call, for its attention to know which padding nobody reads."""
    read_last = call.get("logits_to_keep", 0)
    if not call.model.opreg_takes_any or call.get("labels") is not None or not isinstance(read_last, int):
        return {}
    return {KEYWORD: (call.model.config.get_text_config(), read_last)}


def padding_read_last(module: nn.Module, given: dict[str, Any]) -> int | None:
    """Only so many of the last queries need a result if they are padding. None if all do."""
    config, read_last = given.get(KEYWORD, (None, None))
    return read_last if config is not None and getattr(module, "config", None) is config else None
