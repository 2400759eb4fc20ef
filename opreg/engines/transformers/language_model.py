"""The part of a model that reads its text, and what its structure says about how the tokens meet."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import nn
from transformers import PreTrainedModel

from opreg.engines.transformers.configs import parts

PLAIN_LAYERS = ("full_attention", "sliding_attention", "chunked_attention")
NGRAM_KEYS = ("trigram_input", "encoder_hash_byte_group_size")  # of configs whose embeddings read their neighbours

DELTA_LAYERS = ("Qwen3NextGatedDeltaNet", "Qwen3_5GatedDeltaNet", "Qwen3_5MoeGatedDeltaNet", "KimiLinearDeltaAttention")


class LanguageModel(NamedTuple):
    config: Any
    modules: list[nn.Module]  # without the towers and their projectors

    def delta_layers(self) -> list[nn.Module]:
        """Those whose tokens meet only in one convolution and one delta rule, which `recurrent` can keep apart."""
        return [module for module in self.modules if type(module).__name__ in DELTA_LAYERS]

    def token_mixer(self, apart: Sequence[nn.Module] = ()) -> str | None:
        """The name of a convolution, a recurrence or the like. None if tokens meet only in attention and in `apart`."""
        for kind in getattr(self.config, "layer_types", None) or ():
            if kind not in PLAIN_LAYERS and not (apart and kind == "linear_attention"):
                return f"{kind} layers"
        for key in NGRAM_KEYS:
            if getattr(self.config, key, None):
                return "n-gram embeddings"
        inside = [child for layer in apart for child in layer.children()]
        for module in self.modules:
            if any(module is each for each in inside):
                continue
            if isinstance(module, nn.RNNBase) or (isinstance(module, nn.Conv1d) and module.kernel_size[0] > 1):
                return type(module).__name__
            if isinstance(module, PreTrainedModel) and getattr(module, "_is_stateful", False) and not apart:
                return "recurrent state"
        return None

    def is_causal(self) -> bool:
        has_flag = False
        for module in self.modules:
            if hasattr(module, "is_causal"):
                if module.is_causal:
                    return True
                has_flag = True
        return not has_flag and hasattr(self.config, "use_cache")

    def first_position(self) -> int:
        """RoBERTa and its kin count from behind their padding's index."""
        for module in self.modules:
            table: Any = module._modules.get("position_embeddings")
            if hasattr(type(module), "create_position_ids_from_input_ids"):
                table = module
            if isinstance(index := getattr(table, "padding_idx", None), int):
                return index + 1
        return 0


def language_model(model: PreTrainedModel) -> LanguageModel:
    """Also inside a wrapper whose own config does not name it."""
    config = model.config.get_text_config()
    own = LanguageModel(config, _modules_under(config, model))
    if any(isinstance(module, nn.Embedding) for module in own.modules):
        return own
    for part in parts(model)[1:]:
        if part.main_input_name == "input_ids" and hasattr(part.config.get_text_config(), "vocab_size"):
            return language_model(part)
    return own


def _modules_under(config: Any, module: nn.Module, is_under: bool = False) -> list[nn.Module]:
    """Those whose nearest model has a config of that class."""
    if isinstance(module, PreTrainedModel):
        is_under = type(module.config) is type(config)
    found = [module] if is_under else []
    for child in module.children():
        found += _modules_under(config, child, is_under)
    return found
