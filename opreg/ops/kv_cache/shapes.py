"""The shape of a paged cache, and where slots lie in it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opreg.core.call import TensorInfo
from opreg_reference.formats import Coding, codings


class CacheShape(NamedTuple):
    blocks: int
    block_size: int
    heads: int
    head_size: int

    @classmethod
    def of(cls, cache: Tensor | TensorInfo, layout: str, coding: Coding | None = None) -> "CacheShape":
        """`coding` is that of the keys or the values, in a call with a `kv_format`."""
        if coding:
            return cls(cache.shape[0], cache.shape[2], cache.shape[1], coding.size_of(cache.shape))
        blocks, second, third, head_size = cache.shape
        return cls(blocks, *((second, third) if layout == "NHD" else (third, second)), head_size)

    @classmethod
    def of_keys(cls, arguments: Mapping[str, Any]) -> "CacheShape":
        """Given the arguments of a call on a paged cache, or their metadata."""
        return cls.of(arguments["key_cache"], arguments["layout"], codings(arguments["kv_format"])[0])

    @classmethod
    def of_values(cls, arguments: Mapping[str, Any]) -> "CacheShape":
        return cls.of(arguments["value_cache"], arguments["layout"], codings(arguments["kv_format"])[1])

    @property
    def slots(self) -> int:
        return self.blocks * self.block_size


def harmless_writes(slot_mapping: Tensor, cache: CacheShape) -> tuple[Tensor, tuple[Tensor, Tensor], Tensor]:
    """For a writer that cannot skip a row: the tokens to store, their (blocks, rows), and whether any is valid.

    A row to be skipped repeats a valid row's write. With none, all name slot 0, which must be given what it
    already holds. No shape depends on a slot's value, and nothing is read on the host.
    """
    slots = slot_mapping.long()
    is_valid = (slots >= 0) & (slots < cache.slots)
    tokens = torch.arange(len(slots), device=slots.device)
    tokens = tokens.where(is_valid, (tokens * is_valid).amax())
    any_valid = is_valid.any()
    slots = slots.index_select(0, tokens) * any_valid
    return tokens, (slots // cache.block_size, slots % cache.block_size), any_valid
