"""opreg as the attention of a transformers model: `opreg.transformers.apply(model)`."""

from opreg.engines.transformers.adapter import apply

__all__ = ["apply"]
