"""MLA's cache writes as calls of the preamble kernel: the rotary key is its key, and the latent its value."""

from typing import Protocol

import torch
from torch import Tensor

from opreg import Call
from opreg_native.kv_cache import Scale


class LatentKernel(Protocol):
    def __call__(
        self,
        positions: Tensor | None,
        query_pe: Tensor | None,
        latent: Tensor,
        key_pe: Tensor,
        cos_sin_cache: Tensor | None,
        cache: Tensor,
        slot_mapping: Tensor,
        norm: Tensor | None,
        eps: float,
        scale: Scale,
        mark: int,  # the address of `kit.skip_mark`
        threads: int = 1,  # of the CPU
        /,
    ) -> None: ...


def defines(call: Call) -> dict[str, object]:
    given = call.arguments.get
    table = given("cos_sin_cache")
    return {
        "dtype": call.dtype,
        "cache_dtype": call.cache.dtype,
        "table_dtype": table.dtype if table else torch.float32,
        "head_size": int(call.key_pe.shape[1]),
        "value_size": int(call.latent.shape[1]),
        "rotary_dim": int(table.shape[1]) if table else 0,
        "neox": given("is_neox", False),
        "norm": bool(given("norm")),
    }


def mla_cache_write(
    plan: tuple[LatentKernel, int],
    latent: Tensor,
    key_pe: Tensor,
    cache: Tensor,
    slot_mapping: Tensor,
    *,
    scale: Scale = None,
) -> None:
    kernel, mark = plan
    kernel(None, None, latent, key_pe, None, cache, slot_mapping, None, 0.0, scale, mark)


def rope_mla_write(
    plan: tuple[LatentKernel, int],
    positions: Tensor,
    query_pe: Tensor,
    latent: Tensor,
    key_pe: Tensor,
    cos_sin_cache: Tensor,
    cache: Tensor,
    slot_mapping: Tensor,
    *,
    is_neox: bool = False,
    norm: Tensor | None = None,
    eps: float = 1e-6,
    scale: Scale = None,
) -> None:
    kernel, mark = plan
    kernel(positions, query_pe, latent, key_pe, cos_sin_cache, cache, slot_mapping, norm, eps, scale, mark)
