"""Seeded tensors for parity cases."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

MARGIN_BYTES = 256  # a multiple of every alignment that a kernel may test for


class Inputs:
    """Makes a case's tensors on one device, by default in one dtype.

    Each lies between margins of 0xFF bytes, which are NaN or -1: a stray read spoils the result, and
    a stray write shows when the whole storage is compared.
    """

    def __init__(self, device: torch.device | str, dtype: torch.dtype, seed: int = 0) -> None:
        self.device, self.dtype = torch.device(device), dtype
        self._generator = torch.Generator(self.device if self.device.type == "cuda" else "cpu")
        self._generator.manual_seed(seed)
        self._home = self.device if self.device.type == "meta" else self._generator.device  # of random values

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """NaN, or -1, throughout."""
        dtype = dtype or self.dtype
        size = math.prod(shape) * dtype.itemsize
        buffer = torch.full((size + 2 * MARGIN_BYTES,), 0xFF, dtype=torch.uint8, device=self.device)
        return buffer[MARGIN_BYTES : MARGIN_BYTES + size].view(dtype).view(shape)

    def tensor(self, values: Tensor | Sequence[Any], dtype: torch.dtype | None = None) -> Tensor:
        """A copy of `values`, by default in the case's dtype."""
        source = torch.as_tensor(values)
        return self.empty(*source.shape, dtype=dtype).copy_(source)

    def indices(self, values: Tensor | Sequence[Any], dtype: torch.dtype = torch.int64) -> Tensor:
        """The same, by default as int64."""
        return self.tensor(values, dtype)

    def normal(self, *shape: int, std: float = 1.0, dtype: torch.dtype | None = None) -> Tensor:
        """Random values with a mean of 0."""
        values = torch.randn(shape, generator=self._generator, device=self._home)
        return self.tensor(values.mul_(std), dtype)

    def integers(self, high: int, *shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
        """Integers from 0 to `high - 1`."""
        values = torch.randint(high, shape, generator=self._generator, device=self._home)
        return self.tensor(values, dtype)

    def distinct(self, high: int, count: int, dtype: torch.dtype = torch.int64) -> Tensor:
        """`count` different integers from 0 to `high - 1`, in random order."""
        values = torch.randperm(high, generator=self._generator, device=self._home)
        return self.tensor(values[:count], dtype)

    def misaligned(self, tensor: Tensor) -> Tensor:
        """A contiguous copy that begins one element past an aligned address."""
        return self.empty(tensor.numel() + 1, dtype=tensor.dtype)[1:].view(tensor.shape).copy_(tensor)

    def spread(self, tensor: Tensor) -> Tensor:
        """A copy with a gap after every element."""
        return self.empty(*tensor.shape, 2, dtype=tensor.dtype)[..., 0].copy_(tensor)
