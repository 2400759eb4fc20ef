"""Modules and functions that a model calls, built on the registry's operators."""

from opreg.layers.kv_cache import reshape_and_cache
from opreg.layers.positions import mrope_positions
from opreg.layers.rotary import MRotaryEmbedding, RotaryEmbedding, get_rope

__all__ = ["MRotaryEmbedding", "RotaryEmbedding", "get_rope", "mrope_positions", "reshape_and_cache"]
