"""What connects the tokens of a model's text besides its attention, told from the model's structure."""

from typing import Any

from torch import nn
from transformers import PreTrainedModel

PLAIN_LAYERS = ("full_attention", "sliding_attention", "chunked_attention")


def text_modules(model: Any) -> list[nn.Module]:
    """Those of the language model, without the towers and their projectors."""
    return _text_modules(model, type(model.config.get_text_config()), False)


def _text_modules(module: nn.Module, text_config: type, is_text: bool) -> list[nn.Module]:
    if isinstance(module, PreTrainedModel):
        is_text = type(module.config) is text_config
    found = [module] if is_text else []
    for child in module.children():
        found += _text_modules(child, text_config, is_text)
    return found


def token_mixer(model: Any) -> str | None:
    """The name of a convolution or recurrence along the text, or None if tokens meet only in attention."""
    for kind in getattr(model.config.get_text_config(), "layer_types", None) or ():
        if kind not in PLAIN_LAYERS:
            return f"{kind} layers"
    for module in text_modules(model):
        if isinstance(module, nn.RNNBase) or (isinstance(module, nn.Conv1d) and module.kernel_size[0] > 1):
            return type(module).__name__
        if getattr(module, "_is_stateful", False):
            return "recurrent state"
    return None
