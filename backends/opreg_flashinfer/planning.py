"""What FlashInfer's attention kernels share. Planning reads the lengths on the host, and checks them there."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opreg.kit import MOST_KEYS, aligned, first_bad_bound
from opreg_flashinfer import library

DECODE, FA2, FA3 = "decode", "fa2", "fa3"

# The size that FlashInfer recommends. It splits the keys only while that fills the SMs, so partial results take about
# 130 KB for each SM and 1 KB for each head, whatever the batch.
WORKSPACE_BYTES = 2**27
DEFAULT_PLAN_BYTES = 2**23  # what a wrapper allocates by itself

Result = Tensor | tuple[Tensor, Tensor]


class Scoring(NamedTuple):
    """How a query scores and masks the keys."""

    soft_cap: float
    causal: bool
    window: int | None
    scale: float | None

    @classmethod
    def of(cls, soft_cap: float | None, causal: bool, window: int | None, scale: float | None) -> "Scoring":
        """No sequence has more than MOST_KEYS, and a larger window would overflow."""
        return cls(float(soft_cap or 0), causal, window and min(window, MOST_KEYS), scale and float(scale))

    def options(self) -> dict[str, Any]:
        """Under FlashInfer's names."""
        return {"logits_soft_cap": self.soft_cap, "window_left": (self.window or 0) - 1, "sm_scale": self.scale}


def new_workspace(device: torch.device) -> Tensor:
    return torch.empty(WORKSPACE_BYTES, dtype=torch.uint8, device=device)


def new_wrapper(
    kind: str, kernel: str, layout: str, workspace: Tensor, counts: Tensor, heads: int, kv_heads: int
) -> Any:
    """A "Paged" or "Ragged" wrapper, with room for the plan of sequences that have `counts` queries."""
    wrapper = getattr(library.flashinfer(), f"BatchPrefillWith{kind}KVCacheWrapper")(workspace, layout, backend=kernel)
    if (size := plan_bytes(kernel, int(counts.sum()), len(counts), heads, kv_heads)) > DEFAULT_PLAN_BYTES:
        wrapper.reset_workspace_buffer(workspace, workspace.new_empty(size))
    return wrapper


def plan_bytes(kernel: str, tokens: int, sequences: int, heads: int, kv_heads: int) -> int:
    """An upper bound on the int32 arrays that FlashInfer's scheduler.cuh makes."""
    if kernel == FA3:  # seven for each tile of 128 queries; up to 4096 tiles, each head has a schedule of its own
        tiles = tokens // 128 + sequences
        entries = 7 * max(tiles, heads * min(tiles, 4096))
    else:  # three for each tile of 16 or more rows of a GQA group, one for each sequence and one for each token
        tiles = tokens * (heads // kv_heads) // 16 + sequences
        entries = 3 * tiles + sequences + tokens
    return 4 * entries + 2**16  # the rest grows only with the number of SMs


def bounds_of(counts: Tensor) -> Tensor:
    return torch.cat([counts.new_zeros(1), counts.cumsum(0)]).int()


@dataclass(frozen=True)
class Rows:
    """Which query rows a kernel computes. The others see no key, or belong to an invalid sequence."""

    counts: Tensor  # of computed rows in each sequence, on the CPU
    computed: Tensor | None  # None for all
    invalid: Tensor | None

    @classmethod
    def of(cls, query: Tensor, bounds: Tensor, keys: Tensor, is_invalid: Tensor, causal: bool) -> "Rows":
        """`bounds`, `keys` and `is_invalid` describe the sequences, on the CPU."""
        if first_bad_bound(bounds, len(query)) is not None:
            return cls.all_invalid(query)
        queries = bounds.diff()
        counts = (queries.minimum(keys) if causal else queries * (keys > 0)) * ~is_invalid
        if counts.sum() == len(query):
            return cls(counts, None, None)
        sequence = torch.repeat_interleave(queries)
        is_computed = torch.arange(len(sequence)) >= (bounds[1:] - counts)[sequence]
        return cls(counts, *(mask.nonzero()[:, 0].to(query.device) for mask in (is_computed, is_invalid[sequence])))

    @classmethod
    def all_invalid(cls, query: Tensor) -> "Rows":
        every = torch.arange(len(query), device=query.device)
        return cls(torch.zeros(0), every[:0], every)

    def fill(self, query: Tensor, run: Callable[[Tensor, Tensor, Tensor | None], None], return_lse: bool) -> Result:
        """The whole result. `run` takes the computed rows of the query, and fills in their `out` and any `lse`."""

        def compute(rows: Tensor, return_lse: bool) -> Any:
            out = rows.new_empty(rows.shape)
            lse = rows.new_empty(rows.shape[:-1], dtype=torch.float32) if return_lse else None
            run(rows, out, lse)
            return (out, lse) if return_lse else out

        if self.computed is None and len(query):
            result: Result = compute(aligned(query), return_lse)
            return result
        out, lse = keyless(query)
        if self.computed is not None and self.invalid is not None:
            out[self.invalid] = lse[self.invalid] = torch.nan
            if len(self.computed):
                out[self.computed], lse[self.computed] = compute(query[self.computed].contiguous(), True)
        return (out, lse) if return_lse else out


def keyless(query: Tensor) -> tuple[Tensor, Tensor]:
    return query.new_zeros(query.shape), query.new_full(query.shape[:-1], -torch.inf, dtype=torch.float32)
