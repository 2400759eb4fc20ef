"""The name under which pickles of release 0.1 find a `PagedBatch`."""

from opreg.core.batch import PagedBatch

__all__ = ["PagedBatch"]
