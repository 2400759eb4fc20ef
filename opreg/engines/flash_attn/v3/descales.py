"""The factors by which float8 queries, keys and values are multiplied: one for each sequence and KV head.

`paged_attention` takes one for each head. Otherwise those of the query and the keys go into a 16-bit query, and that
of the values multiplies the output.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from opreg.core.errors import InvalidInputError
from opreg.engines.flash_attn.options import Options, bad_shape, count_sequences
from opreg.ops.kv_cache.spec import check_scale

NAMES = ("q_descale", "k_descale", "v_descale")


class Descales(NamedTuple):
    q: Tensor | None
    k: Tensor | None
    v: Tensor | None

    def check(self, q: Tensor, k: Tensor, v: Tensor, bounds: Tensor | None) -> None:
        if q.itemsize == 1 and not q.dtype == k.dtype == v.dtype == torch.float8_e4m3fn:
            came = f"{q.dtype}, {k.dtype} and {v.dtype}"
            raise InvalidInputError(f"q, the keys and the values are {came}, but for a float8 q all must be e4m3fn")
        shape = count_sequences(q, bounds), k.shape[-2]
        if not shape[1] or q.shape[-2] % shape[1]:
            raise bad_shape("q", q, f"..., a multiple of {shape[1]}, headdim")
        for name, descale, scaled in zip(NAMES, self, (q, k, v), strict=True):
            if descale is None:
                continue
            if scaled.itemsize > 1:
                raise InvalidInputError(f"{name} is given, but must be None: its tensor is {scaled.dtype}, not float8")
            if not isinstance(descale, Tensor) or descale.dtype != torch.float32 or descale.device != q.device:
                raise InvalidInputError(f"{name} must be a float32 tensor on {q.device}")
            if descale.shape != shape:
                raise bad_shape(name, descale, f"{shape[0]}, {shape[1]}")
            if descale.is_cpu and not torch.compiler.is_compiling():
                check_scale(name, descale)

    def as_options(self, q: Tensor) -> Options | None:
        """The scales of `paged_attention`, if it can apply them: every sequence must have the very same row."""
        if self.q is not None and q.itemsize > 1:  # a rotation has widened it
            return None
        if any(each is not None and each.shape[0] != 1 and (each.stride(0) or not each.numel()) for each in self):
            return None
        names = ("q_scale", "k_scale", "v_scale")
        return {name: each[0] for name, each in zip(names, self, strict=True) if each is not None}

    def fold(self, q: Tensor, bounds: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """The query for unscaled keys, and the factor of the output."""
        dtype = torch.bfloat16 if q.itemsize == 1 else q.dtype
        factor = self.k if self.q is None else self.q if self.k is None else self.q * self.k
        scaled = q if factor is None else q.float() * _for_rows(factor, q, bounds)
        return scaled.to(dtype), None if self.v is None else _for_rows(self.v, q, bounds)


def _for_rows(descale: Tensor, q: Tensor, bounds: Tensor | None) -> Tensor:
    """In a shape that broadcasts against `q`."""
    for_heads = descale.repeat_interleave(q.shape[-2] // descale.shape[1], dim=1)[..., None]
    if bounds is None:
        return for_heads[:, None]
    sequence = torch.searchsorted(bounds[1:].contiguous(), torch.arange(q.shape[0], device=q.device), right=True)
    return torch.cat([for_heads, for_heads.new_ones(1, q.shape[-2], 1)])[sequence]  # rows may follow the last end
