"""From a user's words and images to a model's tokens."""

from pathlib import Path
from typing import Any

import transformers

from .models import Llama, Qwen2VL
from .request import ImagePrompt


def encode(tokenizer: Any, content: str | list[dict[str, str]]) -> list[int]:
    """As a user's turn in a chat, if the model has been taught to chat."""
    if tokenizer.chat_template is None and isinstance(content, str):
        return list(tokenizer(content).input_ids)
    chat = [{"role": "user", "content": content}]
    return list(tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False))


def encode_with_image(model: Llama, tokenizer: Any, text: str, path: Path) -> tuple[list[int], ImagePrompt]:
    if not isinstance(model, Qwen2VL):
        raise ValueError("this model takes no images")
    from PIL import Image  # only this path needs Pillow

    processor = transformers.Qwen2VLImageProcessorPil.from_pretrained(tokenizer.name_or_path)
    with Image.open(path) as image:
        pixels = processor(images=image, return_tensors="pt")
    tokens = encode(tokenizer, [{"type": "image"}, {"type": "text", "text": text}])
    at = tokens.index(model.whole_config.image_token_id)  # the template has one placeholder for the whole image
    tokens[at : at + 1] *= len(pixels.pixel_values) // processor.merge_size**2
    return tokens, model.see(tokens, pixels.pixel_values, pixels.image_grid_thw)
