"""The cache formats that `kv_format` names, down to their bytes. docs/small-caches.md describes them.

These bytes are stored data, and every backend writes the same. So each step below is one float32 operation, in a
fixed order.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

KvFormat = Literal["int8", "k8v4", "int4"]

HEADER_BYTES = 4  # of a row: its step and its offset, in bfloat16
SIZE_MULTIPLE = 32  # of a head
LONGEST_ROTATION = 128  # channels
SIGNS = 0x243F6A8885A308D313198A2E03707344  # the first digits of pi. Bit i negates channel i before a rotation
SMALLEST_STEP = 2.0**-100
UNIT_SHARE = 33 / 32 / 128  # of a row's largest magnitude. Rounding the step and the offset adds up to 8 units


@dataclass(frozen=True)
class Coding:
    """How a row, which is one head of one token, becomes signed integers: an element is `offset + code * step`."""

    bits: int

    @property
    def is_rotated(self) -> bool:
        """Sixteen levels cannot hold an outlier and the other elements too, so a rotation spreads it over the row."""
        return self.bits == 4

    @property
    def width(self) -> int:
        """The bytes of four codes. It is a cache's last dimension, which so tells the codings apart."""
        return self.bits // 2

    def row_bytes(self, size: int) -> int:
        return size * self.bits // 8 + HEADER_BYTES

    def row_shape(self, size: int) -> tuple[int, int]:
        """A cache's last two dimensions."""
        return self.row_bytes(size) // self.width, self.width

    def size_of(self, cache_shape: Sequence[int]) -> int:
        return (cache_shape[-2] - HEADER_BYTES // self.width) * 4

    def split(self, cache: Tensor) -> tuple[Tensor, Tensor]:
        """Views `[blocks, block_size, H, bytes]` of the codes and the headers. A block's head has its codes first."""
        blocks, heads, block_size, *row = cache.shape
        slabs, width = cache.view(blocks, heads, -1), math.prod(row) - HEADER_BYTES
        codes, headers = slabs.split_with_sizes([block_size * width, block_size * HEADER_BYTES], dim=2)
        return codes.unflatten(2, (block_size, -1)).transpose(1, 2), headers.unflatten(2, (-1, 4)).transpose(1, 2)

    def encode(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The bytes of the codes and the headers of `[..., size]`. A row that is not finite becomes NaN."""
        half, levels = 2 ** (self.bits - 1), 2**self.bits - 1
        x = rows.float()
        if self.is_rotated:
            x = hadamard(x * (signs(x) / rotation_size(x.shape[-1])))
        span = _span_of_4_bits if self.bits == 4 else _span_of_8_bits
        step, offset = span(x.amin(dim=-1, keepdim=True), x.amax(dim=-1, keepdim=True))
        is_finite = x.isfinite().all(dim=-1, keepdim=True) & step.isfinite()
        codes = ((x - offset) * step.reciprocal()).round().clamp(-half, half - 1).where(is_finite, 0).int() & levels
        if self.bits == 4:
            codes = codes[..., 0::2] | codes[..., 1::2] << 4
        words = (torch.cat([step, offset], dim=-1).view(torch.int32) >> 16).where(is_finite, 0x7FC0)
        return codes.to(torch.uint8), torch.stack([words & 0xFF, words >> 8 & 0xFF], -1).flatten(-2).to(torch.uint8)

    def decode(self, codes: Tensor, headers: Tensor) -> Tensor:
        """In float32."""
        codes, headers, half = codes.int(), headers.int(), 2 ** (self.bits - 1)
        if self.bits == 4:
            codes = torch.stack([codes & 0xF, codes >> 4], dim=-1).flatten(-2)
        step, offset = (headers[..., 0::2] << 16 | headers[..., 1::2] << 24).view(torch.float32).split(1, dim=-1)
        x = offset + ((codes ^ half) - half) * step
        return hadamard(x) * signs(x) if self.is_rotated else x


def _span_of_8_bits(low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    """The step and the offset, in float32, with which the codes reach from `low` to `high`."""
    offset = (high * (128 / 255) + low * (127 / 255) + 0.0).bfloat16().float()  # never -0
    step = torch.maximum((high - offset) * (1 / 127), (offset - low) * (1 / 128))
    return step.clamp(min=SMALLEST_STEP).bfloat16().float(), offset


def _span_of_4_bits(low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    """Those with which the codes stand for the middles of 16 equal parts of that range.

    Each level is a whole number of at most 256 `unit`, so a kernel that multiplies in bfloat16 need not round it.
    """
    least = (torch.maximum(high, -low) * UNIT_SHARE).clamp(min=SMALLEST_STEP)
    unit = (least.view(torch.int32) & 0x7F800000).view(torch.float32)  # the power of two below
    low, high = low / unit, high / unit
    step = ((high - low) * (1 / 16)).ceil().clamp(min=1)
    return step * unit, (((high + low + step) * 0.5).round() + 0.0) * unit


class Format(NamedTuple):
    keys: Coding
    values: Coding


FORMATS: dict[KvFormat, Format] = {
    "int8": Format(Coding(8), Coding(8)),
    "k8v4": Format(Coding(8), Coding(4)),
    "int4": Format(Coding(4), Coding(4)),
}


def codings(kv_format: KvFormat | None) -> tuple[Coding | None, Coding | None]:
    """Of the keys and the values. Without a format, a cache holds floats of its own dtype."""
    return (None, None) if kv_format is None else FORMATS[kv_format]


def rotation_size(size: int) -> int:
    """A row is rotated in parts of so many channels."""
    return math.gcd(size, LONGEST_ROTATION)


def hadamard(rows: Tensor) -> Tensor:
    """The Walsh-Hadamard transform of each part, not normalised, from the nearest pairs to the farthest."""
    for stage in range(rotation_size(rows.shape[-1]).bit_length() - 1):
        first, second = rows.unflatten(-1, (rows.shape[-1] >> stage + 1, 2, 1 << stage)).unbind(-2)
        rows = torch.stack([first + second, first - second], dim=-2).flatten(-3)
    return rows


def signs(rows: Tensor) -> Tensor:
    """1 or -1 for each channel. Nothing is copied from the host, which a CUDA graph could not do."""
    channels = torch.arange(rows.shape[-1], device=rows.device) % LONGEST_ROTATION
    words = sum((channels // 32 == i) * (SIGNS >> 32 * i & 0xFFFFFFFF) for i in range(LONGEST_ROTATION // 32))
    return 1.0 - 2.0 * (words >> channels % 32 & 1).float()


def saturated(rows: Tensor, dtype: torch.dtype) -> Tensor:
    """In `dtype`. Next to its largest value, a code may stand for a larger one."""
    limit = torch.finfo(dtype).max
    return rows.where(rows.isnan(), rows.clamp(-limit, limit)).to(dtype)  # XLA's clamp drops NaN
