"""The models, and loading a checkpoint. transformers reads the files."""

from pathlib import Path
from typing import Any

import torch
import transformers

from .deepseek_v3 import DeepseekV3
from .gemma2 import Gemma2
from .llama import Llama, window_of
from .qwen2_vl import Qwen2VL
from .qwen3_5 import Qwen3_5

__all__ = ["Llama", "Qwen2VL", "load", "model_of"]

MODELS: dict[str, type[Llama]] = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3"), Llama),
    "gemma2": Gemma2,
    "qwen2_vl": Qwen2VL,
    "deepseek_v3": DeepseekV3,
    **dict.fromkeys(("qwen3_5", "qwen3_5_text"), Qwen3_5),
}
# Keys that change a model's result unless they have these values, or are left out.
ONLY_VALUES = {
    "attention_chunk_size": None,
    "per_layer_config": None,
    "num_kv_shared_layers": None,
    "kv_sharing_modes": None,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
}


def load(name: str, dtype: torch.dtype) -> Any:
    """The transformers model in a folder, or of that name on the Hub. Raises for one that would run wrongly."""
    if (Path(name).exists() or name.startswith((".", "/"))) and not Path(name).is_dir():
        raise ValueError("it is not a folder")
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    check(config)  # before the weights are downloaded
    has_images = MODELS[config.model_type] is Qwen2VL
    loader: Any = transformers.AutoModelForImageTextToText if has_images else transformers.AutoModelForCausalLM
    source, loading = loader.from_pretrained(name, dtype=dtype, trust_remote_code=False, output_loading_info=True)
    if loading["missing_keys"]:
        raise ValueError(f"its weights lack {min(loading['missing_keys'])}")
    if unused := [name for name in loading["unexpected_keys"] if ".layers." in name]:
        raise ValueError(f"its weights have {min(unused)}, for which its config has no place")
    return source


def model_of(source: Any) -> Llama:
    """Ours, on the weights of a transformers model. That may be dropped afterwards."""
    check(source.config)
    model = MODELS[source.config.model_type](source)
    check_windows(model.config, source.get_decoder().layers, model.max_length)
    return model


def check(config: Any) -> None:
    if config.model_type not in MODELS:
        raise ValueError(f"its model_type is {config.model_type}, not one of {', '.join(MODELS)}")
    if getattr(config, "quantization_config", None):
        raise ValueError("its weights are quantised")
    text = config.get_text_config()
    for each in (config, text):
        if not getattr(each, "is_causal", True) or getattr(each, "use_bidirectional_attention", False):
            raise ValueError("its attention is bidirectional")
    stated = text.to_dict()
    for key, usual in ONLY_VALUES.items():
        if (stated.get(key) or usual) != usual:
            raise ValueError(f"its {key} is {stated[key]}, which this engine does not implement")
    known = {"full_attention", "linear_attention" if MODELS[config.model_type].has_states else "sliding_attention"}
    if others := set(stated.get("layer_types") or ()) - known:
        raise ValueError(f"its layer_types have {min(others)}, which this engine does not implement")


def check_windows(config: Any, layers: Any, max_length: int) -> None:
    """transformers' cache drops the keys beyond a config's window, even in a model whose mask has none."""
    window, kinds = getattr(config, "sliding_window", None), getattr(config, "layer_types", None)
    for index, layer in enumerate(layers):
        is_sliding = window and window < max_length and (not kinds or kinds[index] == "sliding_attention")
        if is_sliding and window_of(layer.self_attn) != window:
            raise ValueError(
                f"its sliding_window is {window}, which transformers applies to a {config.model_type}'s answer "
                "but not to its prompt. Remove the key or, for a window everywhere in a Llama, load it as a Mistral"
            )
