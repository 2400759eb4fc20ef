"""The shape of a paged cache, and where slots lie in it."""

from typing import NamedTuple

import torch
from torch import Tensor

from opreg.core.call import TensorInfo


class CacheShape(NamedTuple):
    blocks: int
    block_size: int
    heads: int
    head_size: int

    @classmethod
    def of(cls, cache: Tensor | TensorInfo, layout: str) -> "CacheShape":
        blocks, second, third, head_size = cache.shape
        return cls(blocks, *((second, third) if layout == "NHD" else (third, second)), head_size)


def harmless_writes(slot_mapping: Tensor, cache: CacheShape) -> tuple[Tensor, tuple[Tensor, Tensor], Tensor]:
    """For a writer that cannot skip a row: the tokens to store, their (blocks, rows), and whether any is valid.

    A row to be skipped repeats a valid row's write. With none, all name slot 0, which must be given what it
    already holds. No shape depends on a slot's value, and nothing is read on the host.
    """
    slots = slot_mapping.long()
    is_valid = (slots >= 0) & (slots < cache.blocks * cache.block_size)
    tokens = torch.arange(len(slots), device=slots.device)
    tokens = tokens.where(is_valid, (tokens * is_valid).amax())
    any_valid = is_valid.any()
    slots = slots.index_select(0, tokens) * any_valid
    return tokens, (slots // cache.block_size, slots % cache.block_size), any_valid
