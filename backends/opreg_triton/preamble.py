"""The launch of the one kernel behind `rope`, `mrope` and the cache writes."""

import math
from typing import Any, NamedTuple

from torch import Tensor

from opreg import Call
from opreg.kit import CacheShape, TensorInfo, skip_mark
from opreg_triton import launch, target
from opreg_triton.tiling import ceil_div, power_of_two
from opreg_triton.traits import PreambleTraits, code_bits
from opreg_triton.views import UNSCALED, Heads, Matrix, Scale, Vector, indices

# Of five pairs, the fastest on average on an H100, from 1 to 16384 tokens.
ELEMENTS_PER_PROGRAM = 2048
WARPS = 4


class Part(NamedTuple):
    """The query, the key or the value: where it comes from, where it goes, and what is done to it."""

    source: Heads
    destination: Heads
    norm: Vector | tuple[()] = ()
    scale: Scale = UNSCALED


class Norm(NamedTuple):
    eps: float
    weight_offset: float


class Plan:
    """Serves calls of any token count and stride. What the kernel does follows from which arguments the call has."""

    def __init__(self, call: Call, op: str | None = None) -> None:
        """`op` is the name under which a cache write marks what it loses."""
        given = call.arguments
        self._mark = skip_mark(op, call.device) if op else None
        positions = given.get("positions")
        self._has_axes = positions is not None and given.get("sections") is not None and positions.ndim > 1
        self.token_dims: int = 1 if positions is None else positions.ndim - self._has_axes
        head_size = int(call.key.shape[-1] if positions is None else call.head_size)
        self._query_heads = self._heads_in(given.get("query"), head_size)
        self._kv_heads = self._heads_in(call.key, head_size)
        self._norm = Norm(float(given.get("eps", 0)), float(given.get("weight_offset", 0)))

        most_heads = max(self._query_heads, self._kv_heads)
        program_heads = min(power_of_two(most_heads), _heads_per_program(head_size))
        cache = CacheShape.of_values(given) if "value" in given else None
        value_size = int(cache.head_size) if cache else 0
        value_heads = min(program_heads, _heads_per_program(value_size)) if cache else 1
        device = target.of(call.device)
        key_bits, value_bits = code_bits(given.get("kv_format"))
        traits = PreambleTraits(
            device.sm,
            program_heads,
            value_heads,
            query_programs=ceil_div(self._query_heads, program_heads),
            key_programs=ceil_div(self._kv_heads, program_heads),
            value_programs=ceil_div(self._kv_heads, value_heads) if cache else 0,
            head_size=head_size,
            value_size=value_size,
            block_size=int(cache.block_size) if cache else 1,
            key_bits=key_bits,
            value_bits=value_bits,
            **(_rotation_traits(call, self._has_axes) if positions is not None else {}),
        )
        self.head_size = head_size
        self.value_size = value_size
        self._programs = traits.query_programs + traits.key_programs + traits.value_programs
        # Without fused multiply-adds, a rotation has the reference's bits.
        self._kernel = launch.kernel(device, "preamble", traits, num_warps=WARPS, enable_fp_fusion=False)

    def run(
        self,
        query: Part | None,
        key: Part | None,
        value: Part | None = None,
        *,
        positions: Tensor | None = None,
        table: Tensor | None = None,
        slots: Tensor | None = None,
    ) -> None:
        mapped = 0 if slots is None else slots.numel()
        cache_blocks = 0 if value is None else value.destination.data.shape[0]
        if positions is None or table is None:
            tokens = mapped
            rotation: tuple[Any, ...] = (None, 0, None)
            counts = (0, 0, 1, 0, mapped, cache_blocks)
        else:
            shape = positions.shape
            strides = positions.stride()
            has_outer = self.token_dims > 1
            tokens = shape[-2] * shape[-1] if has_outer else shape[-1]
            rotation = (positions, strides[-1], Matrix(table, *table.stride()))
            counts = (strides[0], strides[-2] if has_outer else 0, shape[-1], table.shape[0], mapped, cache_blocks)
        heads = self._query_heads, self._kv_heads
        arguments = (query, key, value, *heads, self._norm, *rotation, *indices(slots), self._mark)
        self._kernel.launch(tokens * self._programs, arguments, counts)

    def _heads_in(self, rows: TensorInfo | None, head_size: int) -> int:
        return 0 if rows is None else math.prod(map(int, rows.shape[self.token_dims :])) // head_size


def _heads_per_program(size: int) -> int:
    return max(1, ELEMENTS_PER_PROGRAM // power_of_two(size))


def _rotation_traits(call: Call, has_axes: bool) -> dict[str, Any]:
    _, height, width = call.sections if has_axes else (0, 0, 0)
    return {
        "pairs": int(call.cos_sin_cache.shape[1]) // 2,
        "is_neox": bool(call.is_neox),
        "has_axes": has_axes,
        "height_pairs": int(height),
        "width_pairs": int(width),
        "is_interleaved": bool(call.arguments.get("interleaved")),
        "is_inplace": bool(call.arguments.get("inplace", True)),  # the fused writes have no such option
    }
