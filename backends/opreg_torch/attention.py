"""Attention, sequence by sequence. The lengths of packed and paged sequences are read on the host.

No sequence's arithmetic depends on another's, so `batch_invariant` always holds.
"""

from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from opreg import Call, PagedBatch
from opreg.kit import FLOATS, KvFormat, codings, first_bad_bound
from opreg_reference.attention import dequantised_query, result_dtype
from opreg_reference.formats import saturated
from opreg_reference.kv_cache import head_size_of, parts_of, rows_at
from opreg_torch.claims import implement
from opreg_torch.kv_cache import Scale, per_head
from opreg_torch.mask import Mask
from opreg_torch.softmax import Scoring, add_gradients, attend, merge

Result = Tensor | tuple[Tensor, Tensor]


def declines(call: Call) -> str | None:
    has_lengths = "batch" in call.arguments or call.cu_seqlens_q is not None or call.key_range is not None
    return (
        "reads the sequences' lengths and key ranges on the host, which a CUDA graph cannot"
        if has_lengths and call.capturing
        else None
    )


@implement("attention", features=["strided", "value_size"], declines=declines)
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    soft_cap: float | None = None,
    causal: bool = False,
    window: int | None = None,
    scale: float | None = None,
    sinks: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_q_len: int | None = None,
    max_kv_len: int | None = None,
    return_lse: bool = False,
    key_range: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    batch_invariant: bool = False,
) -> Result:
    scoring = Scoring(query.shape[-1] ** -0.5 if scale is None else scale, soft_cap, sinks, alibi_slopes)
    out, lse = _empty_result(query, value.shape[-1])

    sequences = _sequences(query, key, cu_seqlens_q, cu_seqlens_k)
    if sequences is None:
        out[:] = lse[:] = torch.nan
    for rows, keys in sequences or ():
        fetch = partial(_cut, key[keys], value[keys])
        mask = Mask(len(query[rows]), len(key[keys]), causal, window, _part(key_range, rows))
        attend(query[rows], mask, fetch, scoring, out[rows], lse[rows])
    return (out, lse) if return_lse else out


@implement("attention_backward", features=["strided", "value_size"], declines=declines)
def attention_backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    lse: Tensor,
    grad_output: Tensor,
    grad_lse: Tensor | None = None,
    *,
    soft_cap: float | None = None,
    causal: bool = False,
    window: int | None = None,
    scale: float | None = None,
    sinks: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_q_len: int | None = None,
    max_kv_len: int | None = None,
    key_range: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    batch_invariant: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    scoring = Scoring(query.shape[-1] ** -0.5 if scale is None else scale, soft_cap, sinks, alibi_slopes)
    delta = (grad_output.float() * output).sum(dim=-1) - (0 if grad_lse is None else grad_lse)
    lse = lse.masked_fill(lse == -torch.inf, torch.inf)  # a row without keys has no weights
    sequences = _sequences(query, key, cu_seqlens_q, cu_seqlens_k)
    start = torch.nan if sequences is None else 0
    grad_query, grad_key, grad_value = (x.new_full(x.shape, start, dtype=torch.float32) for x in (query, key, value))
    for rows, keys in sequences or ():
        by_query = [x[rows] for x in (query, grad_output, lse[..., None], delta[..., None], grad_query)]
        mask = Mask(len(query[rows]), len(key[keys]), causal, window, _part(key_range, rows))
        add_gradients(mask, scoring, by_query, [x[keys] for x in (key, value, grad_key, grad_value)])
    grad_sinks = None
    if sinks is not None:
        grad_sinks = -((sinks.float() - lse).exp() * delta).reshape(-1, len(sinks)).sum(dim=0).to(sinks.dtype)
    return grad_query.to(query.dtype), grad_key.to(key.dtype), grad_value.to(value.dtype), grad_sinks


@implement(
    "paged_attention",
    dtypes=[*FLOATS, torch.float8_e4m3fn],
    features=["strided", "float8_cache", "value_size"],
    declines=declines,
)
def paged_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    batch: PagedBatch,
    *,
    layout: str = "NHD",
    soft_cap: float | None = None,
    causal: bool = True,
    window: int | None = None,
    scale: float | None = None,
    sinks: Tensor | None = None,
    k_scale: Scale = None,
    v_scale: Scale = None,
    return_lse: bool = False,
    out: Tensor | None = None,
    key_range: Tensor | None = None,
    tree_mask: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    batch_invariant: bool = False,
    q_scale: Scale = None,
    kv_format: KvFormat | None = None,
) -> Result:
    scoring = Scoring(query.shape[-1] ** -0.5 if scale is None else scale, soft_cap, sinks, alibi_slopes)
    dtype = result_dtype(query.dtype, None if out is None else out.dtype)
    key_coding, value_coding = codings(kv_format)
    result, lse = _empty_result(query, head_size_of(value_cache, value_coding), torch.float32 if kv_format else dtype)
    keys, values = parts_of(key_cache, layout, key_coding), parts_of(value_cache, layout, value_coding)
    num_blocks, block_size = keys[0].shape[:2]

    def fetch(table: Tensor, start: int, stop: int) -> tuple[Tensor, Tensor]:
        tokens = torch.arange(start, stop, device=query.device)
        where = table[tokens // block_size].clamp(0, num_blocks - 1), tokens % block_size
        key, value = rows_at(keys, key_coding, *where), rows_at(values, value_coding, *where)
        return _dequantised(key, k_scale), _dequantised(value, v_scale)

    def has_bad_block(table: Tensor, mask: Mask) -> bool:
        seen = mask.seen_range(0, mask.queries)
        entries = slice(seen.start // block_size, -(-seen.stop // block_size))
        for entry in ((table[entries] < 0) | (table[entries] >= num_blocks)).nonzero()[:, 0].tolist():
            start = (entries.start + entry) * block_size
            hidden = mask.hidden(range(mask.queries), range(start, min(start + block_size, mask.keys)), query.device)
            if hidden is None or not hidden.all():
                return True
        return False

    def fill(rows: slice, table: Tensor, length: int) -> None:
        mask = Mask(rows.stop - rows.start, length, causal, window, _part(key_range, rows), _part(tree_mask, rows))
        fits = 0 <= length <= len(table) * block_size and (tree_mask is None or mask.queries <= tree_mask.shape[1])
        if fits and not has_bad_block(table, mask):
            own = query[rows] if q_scale is None else dequantised_query(query[rows].float(), q_scale)
            attend(own, mask, partial(fetch, table), scoring, result[rows], lse[rows])
        else:
            result[rows] = lse[rows] = torch.nan

    if not query.is_meta:
        bounds = torch.arange(len(query) + 1, device="cpu") if batch.cu_seqlens_q is None else batch.cu_seqlens_q
        if (sequences := _slices(bounds, len(query))) is None:
            result[:] = lse[:] = torch.nan
        else:
            for sequence in zip(sequences, batch.block_table.long(), batch.kv_lens.tolist(), strict=True):
                fill(*sequence)
    result = saturated(result, dtype) if kv_format else result
    out = result if out is None else out.copy_(result)
    return (out, lse) if return_lse else out


@implement("merge_attention", features=["strided"])
def merge_attention(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> tuple[Tensor, Tensor]:
    lse_a, lse_b = (lse.masked_fill(lse == torch.inf, -torch.inf) for lse in (lse_a, lse_b))
    out, lse = merge(out_a, lse_a, out_b, lse_b)
    return out.to(out_a.dtype).contiguous(), lse.contiguous()


def _empty_result(query: Tensor, value_size: int, dtype: torch.dtype | None = None) -> tuple[Tensor, Tensor]:
    """The result for rows that see no key."""
    rows = query.shape[:-1]
    return query.new_zeros(*rows, value_size, dtype=dtype), query.new_full(rows, -torch.inf, dtype=torch.float32)


def _sequences(
    query: Tensor, key: Tensor, cu_seqlens_q: Tensor | None, cu_seqlens_k: Tensor | None
) -> list[tuple[Any, Any]] | None:
    """Each sequence's index into the queries, and into the keys. None if the bounds are bad.

    The rows before the first bound count as a sequence without keys.
    """
    if query.is_meta:
        return []
    if query.dim() == 4:
        return [(i, i) for i in range(len(query))]
    if cu_seqlens_q is None or cu_seqlens_k is None:
        return [(None if query.dim() == 2 else slice(None), slice(None))]
    rows, keys = _slices(pad(cu_seqlens_q, (1, 0)), len(query)), _slices(pad(cu_seqlens_k, (1, 0)), len(key))
    return None if rows is None or keys is None else list(zip(rows, [slice(0, 0), *keys[1:]], strict=True))


def _slices(bounds: Tensor, rows: int) -> list[slice] | None:
    """None unless the bounds rise from 0 to at most `rows`."""
    is_sound = first_bad_bound(bounds := bounds.cpu(), rows) is None
    return [slice(start, stop) for start, stop in pairwise(bounds.tolist())] if is_sound else None


def _part(per_query: Tensor | None, rows: Any) -> Tensor | None:
    return None if per_query is None else per_query[rows]


def _cut(key: Tensor, value: Tensor, start: int, stop: int) -> tuple[Tensor, Tensor]:
    return key[start:stop].float(), value[start:stop].float()


def _dequantised(rows: Tensor, scale: Scale) -> Tensor:
    return rows.float() if scale is None else rows.float() * per_head(scale, rows.device)
