"""Rotary position embedding: `rope` and `mrope`."""
