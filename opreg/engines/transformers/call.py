"""The arguments of a model's `forward` by name, whether they came by position or by keyword."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from transformers import Cache


@dataclass
class ModelCall:
    model: Any  # a `Switched` one
    args: list[Any]
    keywords: dict[str, Any]

    def get(self, name: str, default: Any = None) -> Any:
        place = self._place(name)
        return self.keywords.get(name, default) if place is None else self.args[place]

    def set(self, name: str, value: Any) -> None:
        if (place := self._place(name)) is None:
            self.keywords[name] = value
        else:
            self.args[place] = value

    def tokens_name(self) -> str | None:
        """The argument that holds the text, [B, T] or [B, T, hidden]. A tower's call has none."""
        own_first = self.model.opreg_names[:1] if self.model.main_input_name == "input_ids" else ()
        for name in ("input_ids", "inputs_embeds", "decoder_input_ids", "decoder_inputs_embeds", *own_first):
            tokens = self.get(name)
            if isinstance(tokens, Tensor) and tokens.dim() > 1 and ("embeds" in name or not tokens.is_floating_point()):
                return name
        return None

    def cached_tokens(self) -> int | Tensor:
        """A static cache counts them on the device."""
        cache = self.cache()
        return 0 if cache is None else cache.get_seq_length()

    def keeps_cache(self) -> bool:
        use_cache = self.get("use_cache")
        if use_cache is None:
            use_cache = getattr(self.model.config.get_text_config(), "use_cache", False)
        return self.cache() is not None or bool(use_cache)

    def cache(self) -> Cache | None:
        caches = [value for value in (*self.args, *self.keywords.values()) if isinstance(value, Cache)]
        return caches[0] if caches else None

    def _place(self, name: str) -> int | None:
        positional = self.model.opreg_names[: len(self.args)]
        return positional.index(name) if name in positional else None
