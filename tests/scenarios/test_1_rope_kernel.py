"""Scenario 1: a RoPE kernel equals the native path."""

from typing import NamedTuple

import pytest
import torch

from opreg import RotaryEmbedding, registry
from support import grid, only


class Shape(NamedTuple):
    head_size: int
    rotary_dim: int
    max_position: int
    base: int
    dtype: torch.dtype
    batch: int
    length: int
    heads: int

    def layer(self, device, kind=RotaryEmbedding):
        return kind(self.head_size, self.rotary_dim, self.max_position, self.base, True, self.dtype).to(device)

    def inputs(self, device, with_offsets):
        positions = torch.arange(self.length, device=device).repeat(self.batch)
        query, key = torch.randn(2, len(positions), self.heads * self.head_size).to(device, self.dtype)
        offsets = torch.randint_like(positions, self.max_position - self.length) if with_offsets else None
        return positions, query, key, offsets


SHAPES = [Shape(128, 64, 4096, 10000, torch.float32, 4, 32, 8), Shape(64, 32, 2048, 8000, torch.bfloat16, 2, 16, 4)]
pytestmark = [
    pytest.mark.parametrize(("shape", "backend", "device"), grid("rope", SHAPES)),
    pytest.mark.parametrize("with_offsets", [False, True], ids=["no offsets", "offsets"]),
]


def assert_matches(actual, expected, backend):
    """In bfloat16, 1e-3 leaves no room for another rounding, and FlashInfer fuses its multiply-adds."""
    rounds_otherwise = backend == "flashinfer" and expected[0].dtype == torch.bfloat16
    rtol = 1.6e-2 if rounds_otherwise else 1e-3
    torch.testing.assert_close(actual, expected, rtol=rtol, atol=1e-3)


@pytest.mark.parametrize("inplace", [False, True], ids=["into new tensors", "in place"])
def test_the_layer_equals_its_native_path(shape, backend, device, with_offsets, inplace):
    layer = shape.layer(device)
    positions, query, key, offsets = shape.inputs(device, with_offsets)
    before = query.clone(), key.clone()
    expected = layer.forward_native(positions, query, key, offsets)

    with only(backend):
        actual = layer(positions, query, key, offsets, inplace=inplace)

    assert_matches(actual, expected, backend)
    torch.testing.assert_close((query, key), actual if inplace else before, rtol=0, atol=0)


def test_a_kernel_authors_subclass_equals_a_plain_layer(shape, backend, device, with_offsets):
    class KernelUnderTest(RotaryEmbedding):
        def forward_cuda(self, positions, query, key, offsets=None):
            self.cos_sin_cache = self.cos_sin_cache.to(query.device, dtype=query.dtype)
            positions = positions if offsets is None else positions + offsets
            kernel = registry.get("rope", backend=backend)
            kernel(positions, query, key, self.head_size, self.cos_sin_cache, self.is_neox_style, inplace=True)
            return query, key

    positions, query, key, offsets = shape.inputs(device, with_offsets)
    expected = shape.layer(device).forward_native(positions, query, key, offsets)

    with only(backend):
        actual = shape.layer(device, KernelUnderTest).forward_cuda(positions, query, key, offsets)

    assert_matches(actual, expected, backend)
