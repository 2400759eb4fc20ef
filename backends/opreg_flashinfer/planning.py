"""What FlashInfer's planned kernels share. Planning reads the lengths on the host, and checks them there."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opreg import Call
from opreg.kit import Extent, aligned, first_bad_bound, gpu_of
from opreg_flashinfer import library

WORKSPACE_BYTES = 2**27  # the size that FlashInfer recommends
LONGEST_SHORT_QUERY = 128  # the Hopper kernel never splits the keys, so short queries leave it idle

Result = Tensor | tuple[Tensor, Tensor]


def declines_options(call: Call) -> str | None:
    return (
        "takes a row's maximum before scaling, so needs a positive scale"
        if call.scale is not None and call.scale <= 0
        else None
    )


def kernel_for(call: Call) -> str:
    """Only "fa2" starts reading at the window's first key, and takes a float8 cache with a wider query."""
    extent = Extent.of(call)
    is_plain = call.window is None and extent.stored == call.dtype
    is_hopper = gpu_of(call.device).sm == 90
    return "fa3" if is_hopper and is_plain and extent.longest_query > LONGEST_SHORT_QUERY else "fa2"


def scoring(soft_cap: float | None, window: int | None, scale: float | None) -> dict[str, Any]:
    window_left = -1 if window is None else min(window - 1, 2**30)
    return {"logits_soft_cap": float(soft_cap or 0), "window_left": window_left, "sm_scale": scale}


def new_wrapper(kind: str, device: torch.device, layout: str, kernel: str) -> Any:
    workspace = torch.empty(WORKSPACE_BYTES, dtype=torch.uint8, device=device)
    return getattr(library.flashinfer(), f"BatchPrefillWith{kind}KVCacheWrapper")(workspace, layout, backend=kernel)


def bounds_of(counts: Tensor) -> Tensor:
    return torch.cat([counts.new_zeros(1), counts.cumsum(0)]).int()


@dataclass(frozen=True)
class Rows:
    """Which query rows a kernel computes. The others see no key, or belong to a spoilt sequence."""

    counts: Tensor  # of computed rows in each sequence, on the CPU
    computed: Tensor | None  # None for all
    spoilt: Tensor | None

    @classmethod
    def of(cls, query: Tensor, bounds: Tensor, keys: Tensor, is_spoilt: Tensor, causal: bool) -> "Rows":
        """`bounds`, `keys` and `is_spoilt` describe the sequences, on the CPU."""
        if first_bad_bound(bounds, len(query)) is not None:
            return cls.all_spoilt(query)
        queries = bounds.diff()
        counts = (queries.minimum(keys) if causal else queries * (keys > 0)) * ~is_spoilt
        if counts.sum() == len(query):
            return cls(counts, None, None)
        sequence = torch.repeat_interleave(queries)
        is_computed = torch.arange(len(sequence)) >= (bounds[1:] - counts)[sequence]
        return cls(counts, *(mask.nonzero()[:, 0].to(query.device) for mask in (is_computed, is_spoilt[sequence])))

    @classmethod
    def all_spoilt(cls, query: Tensor) -> "Rows":
        every = torch.arange(len(query), device=query.device)
        return cls(torch.zeros(0), every[:0], every)

    def fill(self, query: Tensor, run: Callable[..., Any], return_lse: bool) -> Result:
        """The whole result, with `run` as a wrapper's, but for its keys and values."""

        def compute(rows: Tensor, return_lse: bool) -> Any:
            return run(rows, out=rows.new_empty(rows.shape), return_lse=return_lse, lse_base="ln")

        if self.computed is None and len(query):
            result: Result = compute(aligned(query), return_lse)
            return result
        out, lse = keyless(query)
        if self.computed is not None and self.spoilt is not None:
            out[self.spoilt] = lse[self.spoilt] = torch.nan
            if len(self.computed):
                out[self.computed], lse[self.computed] = compute(query[self.computed].contiguous(), True)
        return (out, lse) if return_lse else out


def keyless(query: Tensor) -> tuple[Tensor, Tensor]:
    return query.new_zeros(query.shape), query.new_full(query.shape[:-1], -torch.inf, dtype=torch.float32)


def build_batch_module(call: Call, kernel: str, kv_dtype: torch.dtype) -> None:
    size, has_window = call.query.shape[-1], call.window is not None
    dtypes = call.dtype, kv_dtype, call.dtype, torch.int32
    variant = *dtypes, size, size, 0, has_window, bool(call.soft_cap), False, False
    library.flashinfer().prefill.get_batch_prefill_module(kernel, *variant)
