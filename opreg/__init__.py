"""LLM inference operators with interchangeable backends. Model code calls `registry.get("rope")`."""

from importlib import import_module
from types import ModuleType

from opreg.core.batch import PagedBatch
from opreg.core.call import Call
from opreg.core.errors import (
    ConfigError,
    InvalidInputError,
    NoBackendError,
    OpregError,
    ParityError,
    UnknownOpError,
)
from opreg.core.inputs import Inputs
from opreg.core.spec import Case, Gradient, OpSpec, Tolerance
from opreg.layers import MRotaryEmbedding, RotaryEmbedding, get_rope, reshape_and_cache
from opreg.runtime.registry import registry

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
