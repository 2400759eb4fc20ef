"""Packed sequences whose keys lie in blocks, with the gradient that `paged_attention` lacks."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from opreg.engines.flash_attn.options import Options, bad_shape
from opreg.ops.attention.batch import PagedBatch
from opreg.runtime.operators import attention_backward, paged_attention


def bind_paged(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    table: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_q_len: int | None,
    max_kv_len: int | None,
) -> partial[Any]:
    """`paged_attention`, with its tensors bound."""
    if cu_seqlens_q.ndim != 1:
        raise bad_shape("cu_seqlens_q", cu_seqlens_q, "batch + 1")
    # A PagedBatch begins at row 0, so the first sequence takes any rows before it. Its own queries keep their
    # positions, which count from its end. `triu` clears the first bound in one launch.
    bounds = cu_seqlens_q[None].triu(1)[0]
    batch = PagedBatch(table, cu_seqlens_k.diff(), bounds, max_q_len=max_q_len, max_kv_len=max_kv_len)
    needs_gradient = (q.requires_grad or k.requires_grad or v.requires_grad) and torch.is_grad_enabled()
    return partial(_with_gradient if needs_gradient else paged_attention, q, k, v, batch)


def _with_gradient(q: Tensor, k: Tensor, v: Tensor, batch: PagedBatch, return_lse: bool = False, **options: Any) -> Any:
    out, lse = _Gathering.apply(q, k, v, batch, options)  # type: ignore[no-untyped-call]
    return (out, lse) if return_lse else out


class _Gathering(torch.autograd.Function):
    """Only the backward pass copies the keys out of their blocks, so a call that never has one pays nothing for it."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, batch: PagedBatch, options: Options) -> Any:
        out, lse = paged_attention(q, k, v, batch, **options, return_lse=True)
        ctx.options = options
        ctx.save_for_backward(q, k, v, out, lse, batch.block_table, batch.kv_lens, batch.cu_seqlens_q)
        return out, lse

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor, grad_lse: Tensor) -> Any:
        q, k, v, out, lse, table, kv_lens, cu_seqlens_q = ctx.saved_tensors
        blocks, block_size = k.shape[:2]
        # No length is read, so there is a row for each key that the table has room for. Spare rows get a gradient of 0.
        bounds = pad(kv_lens.cumsum(0), (1, 0))
        rows = torch.arange(table.numel() * block_size, device=q.device)
        sequence = torch.searchsorted(bounds[1:], rows, right=True).clamp(max=table.shape[0] - 1)
        position = (rows - bounds[sequence]).clamp(max=table.shape[1] * block_size - 1)
        places = table[sequence, position // block_size].long().clamp(0, blocks - 1), position % block_size
        packed = {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": bounds}
        grad_q, grad_k, grad_v, _ = attention_backward(
            q, k[places], v[places], out, lse, grad_out, grad_lse, **packed, **ctx.options
        )
        scattered = (
            torch.zeros_like(cache).index_put(places, grad, accumulate=True) if is_needed else None
            for cache, grad, is_needed in zip((k, v), (grad_k, grad_v), ctx.needs_input_grad[1:3], strict=True)
        )
        return grad_q, *scattered, None, None
