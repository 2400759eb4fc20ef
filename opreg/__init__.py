"""LLM inference operators with interchangeable backends. Model code calls `registry.get("rope")`."""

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
from opreg.spec import Case, OpSpec, Tolerance

__all__ = [
    "Call",
    "Case",
    "ConfigError",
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
