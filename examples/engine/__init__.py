"""A small serving engine on opreg. docs/engine.md says how to run it, and in which order to read it."""

from .loop import Engine
from .models import load, model_of
from .request import Request

__all__ = ["Engine", "Request", "load", "model_of"]
