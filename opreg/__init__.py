"""LLM inference operators with interchangeable backends. Model code calls `registry.get("rope")`."""

from importlib import import_module
from types import ModuleType

from opreg.batch import PagedBatch
from opreg.call import Call
from opreg.dispatch import registry
from opreg.errors import (
    ConfigError,
    InvalidInputError,
    NoBackendError,
    OpregError,
    ParityError,
    UnknownOpError,
)
from opreg.inputs import Inputs
from opreg.layers import MRotaryEmbedding, RotaryEmbedding, get_rope, reshape_and_cache
from opreg.spec import Case, Gradient, OpSpec, Tolerance

__all__ = [
    "Call",
    "Case",
    "ConfigError",
    "Gradient",
    "Inputs",
    "InvalidInputError",
    "MRotaryEmbedding",
    "NoBackendError",
    "OpSpec",
    "OpregError",
    "PagedBatch",
    "ParityError",
    "RotaryEmbedding",
    "Tolerance",
    "UnknownOpError",
    "get_rope",
    "registry",
    "reshape_and_cache",
]


def __getattr__(name: str) -> ModuleType:
    """`opreg.transformers` is imported when it is first used, since that imports transformers."""
    if name != "transformers":
        raise AttributeError(f"module 'opreg' has no attribute {name!r}")
    return import_module("opreg.transformers")
