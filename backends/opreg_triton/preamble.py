"""The launch of the one kernel behind `rope`, `mrope`, `kv_cache_write` and `rope_kv_write`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from opreg.kit import CacheShape
from opreg_triton.launch import Target, ceil_div, power_of_two
from opreg_triton.views import Heads, Scale, Vector, cache_scale, vector

# Of five pairs, the fastest on average on an H100, from 1 to 16384 tokens.
LANES_PER_PROGRAM = 2048
WARPS = 4


class Part(NamedTuple):
    """The query, the key or the value: where it comes from, what is done to it, and where it goes."""

    source: Heads
    destination: Heads
    heads: tuple[int]
    norm: Vector
    scale: Scale

    @classmethod
    def of(
        cls,
        rows: Tensor,
        token_dims: int,
        size: int,
        destination: Heads | None = None,
        norm: Tensor | None = None,
        scale: float | Tensor | None = None,
    ) -> "Part":
        source, heads = Heads.of_tokens(rows, token_dims, size), math.prod(rows.shape[token_dims:]) // size
        return cls(source, destination or source, (heads,), vector(norm), cache_scale(scale))


@dataclass(frozen=True)
class Rotation:
    positions: Tensor
    table: Tensor
    is_neox: bool
    sections: Sequence[int] | None
    interleaved: bool

    @property
    def has_axes(self) -> bool:
        return self.sections is not None and self.positions.dim() > 1

    @property
    def tokens(self) -> Sequence[int]:
        return self.positions.shape[self.has_axes :]

    def arguments(self) -> dict[str, Any]:
        strides = self.positions.stride()
        _, height, width = self.sections if self.sections and self.has_axes else (0, 0, 0)
        return {
            "positions": self.positions,
            "axis_stride": strides[0],
            "outer_stride": strides[-2] if len(self.tokens) > 1 else 0,
            "inner_stride": strides[-1],
            "inners": self.tokens[-1],
            "table": (self.table, *self.table.stride()),
            "table_rows": len(self.table),
            "PAIRS": self.table.shape[1] // 2,
            "NEOX": self.is_neox,
            "AXES": self.has_axes,
            "HEIGHT": height,
            "WIDTH": width,
            "INTERLEAVED": self.interleaved,
        }


def cache_arguments(slots: Tensor, value_cache: Tensor, layout: str) -> dict[str, Any]:
    shape = CacheShape.of(value_cache, layout)
    return {
        "slots": vector(slots),
        "mapped": len(slots),
        "blocks": shape.blocks,
        "BLOCK_SIZE": shape.block_size,
        "VALUE_SIZE": shape.head_size,
    }


def launch(target: Target, tokens: int, head_size: int, parts: dict[str, Part], **arguments: Any) -> None:
    most = max(part.heads[0] for part in parts.values())
    heads = min(power_of_two(most), max(1, LANES_PER_PROGRAM // power_of_two(head_size)))
    groups = {name: ceil_div(part.heads[0], heads) for name, part in parts.items()}
    target.launch(
        "preamble",
        tokens * sum(groups.values()),
        **parts,
        **{f"{name.upper()}_GROUPS": count for name, count in groups.items()},
        **arguments,
        HEAD_SIZE=head_size,
        HEADS=heads,
        num_warps=WARPS,
        enable_fp_fusion=False,
    )
