"""The models, and loading a checkpoint. transformers reads the files."""

from pathlib import Path
from typing import Any

import torch
import transformers

from .deepseek_v3 import DeepseekV3
from .gemma2 import Gemma2
from .llama import Llama
from .qwen2_vl import Qwen2VL

__all__ = ["Llama", "Qwen2VL", "load", "model_of"]

MODELS: dict[str, type[Llama]] = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3"), Llama),
    "gemma2": Gemma2,
    "qwen2_vl": Qwen2VL,
    "deepseek_v3": DeepseekV3,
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
    return MODELS[source.config.model_type](source)


def check(config: Any) -> None:
    if config.model_type not in MODELS:
        raise ValueError(f"its model_type is {config.model_type}, not one of {', '.join(MODELS)}")
    if getattr(config, "quantization_config", None):
        raise ValueError("its weights are quantised")
    if not getattr(config, "is_causal", True) or getattr(config, "use_bidirectional_attention", False):
        raise ValueError("its attention is bidirectional")
