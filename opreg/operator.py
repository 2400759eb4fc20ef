"""The name under which pickles find an operator."""

from opreg.runtime.operator import _fetch

__all__ = ["_fetch"]
