"""What connects the tokens of a model's text besides its attention, told from the model's structure."""

from typing import Any

from torch import nn
from transformers import PreTrainedModel

from opreg.engines.transformers.configs import parts

PLAIN_LAYERS = ("full_attention", "sliding_attention", "chunked_attention")


def text_config(model: Any) -> Any:
    """That of the language model, also inside a wrapper whose own config does not name it."""
    own = model.config.get_text_config()
    if any(isinstance(module, nn.Embedding) for module in _text_modules(model, type(own), False)):
        return own
    for part in parts(model)[1:]:
        if part.main_input_name == "input_ids" and hasattr(part.config.get_text_config(), "vocab_size"):
            return part.config.get_text_config()
    return own


def text_modules(model: nn.Module) -> list[nn.Module]:
    """Those of the language model, without the towers and their projectors."""
    return _text_modules(model, type(text_config(model)), False)


def _text_modules(module: nn.Module, config_class: type, is_text: bool) -> list[nn.Module]:
    if isinstance(module, PreTrainedModel):
        is_text = type(module.config) is config_class
    found = [module] if is_text else []
    for child in module.children():
        found += _text_modules(child, config_class, is_text)
    return found


def token_mixer(model: nn.Module) -> str | None:
    """The name of a convolution or recurrence along the text, or None if tokens meet only in attention."""
    for kind in getattr(text_config(model), "layer_types", None) or ():
        if kind not in PLAIN_LAYERS:
            return f"{kind} layers"
    for module in text_modules(model):
        if isinstance(module, nn.RNNBase) or (isinstance(module, nn.Conv1d) and module.kernel_size[0] > 1):
            return type(module).__name__
        if getattr(module, "_is_stateful", False):
            return "recurrent state"
    return None
