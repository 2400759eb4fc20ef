"""What FlashAttention-3 has for splitting a call's keys: joining the parts' results, and planning the split."""

from collections.abc import Sequence

import torch
from torch import Tensor

from opreg.core.dtypes import FLOATS
from opreg.core.errors import InvalidInputError
from opreg.core.validation import need
from opreg.engines.flash_attn.options import bad_shape
from opreg.runtime.operators import merge_attention


def flash_attn_combine(
    out_partial: Tensor, lse_partial: Tensor, out: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """Join the results of attention over disjoint sets of keys.

    Args:
        out_partial: `[splits, batch, seqlen, nheads, headdim]`.
        lse_partial: Float32 `[splits, batch, seqlen, nheads]`. A part whose lse is infinite has no keys.
        out: Write the result here.
        out_dtype: The default is that of `out`, or else that of `out_partial`.

    Returns:
        The output, and the lse `[batch, seqlen, nheads]`.
    """
    if out_partial.ndim != 5 or not out_partial.shape[0]:
        raise bad_shape("out_partial", out_partial, "splits > 0, batch, seqlen, nheads, headdim")
    if lse_partial.shape != out_partial.shape[:-1]:
        raise bad_shape("lse_partial", lse_partial, ", ".join(map(str, out_partial.shape[:-1])))
    need(lse_partial.dtype == torch.float32, "lse_partial", lse_partial.dtype, "float32")
    dtype = out_dtype or (out_partial if out is None else out).dtype
    need(dtype in FLOATS, "out_dtype", dtype, "float32, float16 or bfloat16")
    if out is not None and (out.shape != out_partial.shape[1:] or out.dtype != dtype):
        raise InvalidInputError(f"out must be {dtype} of shape {list(out_partial.shape[1:])}")
    parts = out_partial.detach().float().unbind()
    lses = lse_partial.detach().unbind()
    # Merging with a part that has no keys clears the rows in which a single part has none either.
    merged, lse = (parts[-1], lses[-1] if len(parts) > 1 else torch.full_like(lses[0], -torch.inf))
    for number in range(max(len(parts) - 1, 1)):
        merged, lse = merge_attention(merged, lse, parts[number], lses[number])
    # As in FlashAttention-3, the lse is a view of one that has its heads first.
    return merged.to(dtype) if out is None else out.copy_(merged), lse.mT.contiguous().mT


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    qkv_dtype: torch.dtype = torch.bfloat16,
    headdim_v: int | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_size: int | None = None,
    max_seqlen_k_new: int = 0,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    has_softcap: bool = False,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> Tensor:
    """An empty int32 tensor, to pass as `scheduler_metadata`. opreg's kernels make their own schedule."""
    return cache_seqlens.new_empty(0, dtype=torch.int32)
