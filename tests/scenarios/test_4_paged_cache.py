"""Scenario 4: writing a paged KV cache, on the CPU, on a GPU and on XLA."""

from functools import lru_cache

import pytest
import torch

from opreg import reshape_and_cache
from support import grid, only

# tokens, heads, head size, blocks, block size
SHAPES = [
    (32, 12, 64, 4, 128),
    (1, 12, 64, 4, 128),
    (128, 12, 64, 4, 128),
    (64, 16, 96, 8, 256),
    (256, 16, 96, 8, 256),
    (48, 32, 128, 16, 512),
    (512, 32, 128, 16, 512),
    (1024, 8, 32, 32, 32),
    (16, 64, 256, 4, 64),
    (2048, 24, 128, 64, 128),
    (4, 2, 16, 2, 16),
    (1, 1, 8, 1, 8),
]
ON_XLA = [pytest.param(shape, "torch", "xla", marks=pytest.mark.xla, id=f"xla-{shape}") for shape in SHAPES]


@lru_cache(maxsize=1)
def written_token_by_token(tokens, heads, head_size, blocks, block_size):
    key, value = torch.randn(2, tokens, heads, head_size)
    slots = torch.randperm(blocks * block_size)[:tokens]
    cache = torch.zeros(2, blocks, heads, block_size, head_size)
    for token, slot in enumerate(slots.tolist()):
        block, row = divmod(slot, block_size)
        cache[0, block, :, row], cache[1, block, :, row] = key[token], value[token]
    return key, value, slots, cache


@pytest.mark.parametrize(("shape", "backend", "device"), grid("kv_cache_write", SHAPES) + ON_XLA)
def test_the_cache_equals_one_written_token_by_token(shape, backend, device):
    key, value, slots, expected = written_token_by_token(*shape)
    cache = torch.zeros(expected.shape, device=torch.device(device))
    with only(backend):
        reshape_and_cache(key.to(device), value.to(device), cache, slots.to(device))
    assert torch.equal(cache.cpu(), expected)
