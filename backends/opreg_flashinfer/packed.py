"""Attention over packed sequences, on the ragged kernels. Each call makes a plan."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from opreg.kit import first_bad_bound
from opreg_flashinfer.planning import FA2, FA3, Result, Rows, Scoring, bounds_of, new_workspace, new_wrapper


def attend(
    kernel: str,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    scoring: Scoring,
    return_lse: bool,
) -> Result:
    q_bounds, k_bounds = (pad(bounds.cpu().long(), (1, 0)) for bounds in (cu_seqlens_q, cu_seqlens_k))
    keys = k_bounds.diff()
    keys[0] = 0  # the rows before the first bound count as a sequence without keys
    is_sound = first_bad_bound(k_bounds, len(key)) is None
    rows = Rows.of(query, q_bounds, keys, keys < 0, scoring.causal) if is_sound else Rows.all_invalid(query)

    def run(queries: Tensor, out: Tensor, lse: Tensor | None) -> None:
        used = slice(int(k_bounds[1]), int(k_bounds[-1]))
        _, heads, head_size = query.shape
        chosen = _kernel_for(kernel, value[used])
        wrapper = new_wrapper("Ragged", chosen, "NHD", new_workspace(query.device), rows.counts, heads, key.shape[1])
        wrapper.plan(
            bounds_of(rows.counts),
            bounds_of(keys),
            heads,
            key.shape[1],
            head_size,
            causal=scoring.causal,
            q_data_type=query.dtype,
            **scoring.options(),
        )
        wrapper.run(queries, key[used], value[used], out=out, lse=lse, return_lse=lse is not None, lse_base="ln")

    return rows.fill(query, run, return_lse)


def _kernel_for(preferred: str, value: Tensor) -> str:
    """FA3 loads whole tiles past a sequence's end, and a weight of 0 times a neighbour's infinity is NaN."""
    if preferred == FA3 and not value.sum(dtype=torch.float32).isfinite():
        return FA2
    return preferred
