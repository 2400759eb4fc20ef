"""Attention in float64, one sequence and one head at a time."""

from itertools import pairwise
from typing import Any, Literal, Protocol

import torch
from torch import Tensor

from opreg_reference.formats import KvFormat, codings, saturated
from opreg_reference.kv_cache import head_size_of, parts_of, per_head, rows_at
from opreg_reference.mask import Mask, part


class PagedBatch(Protocol):
    @property
    def block_table(self) -> Tensor: ...
    @property
    def kv_lens(self) -> Tensor: ...
    @property
    def cu_seqlens_q(self) -> Tensor | None: ...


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
    out: Tensor | None = None,
    key_range: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    batch_invariant: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Compute `softmax(mask(cap(scale * query . key))) @ value`, with grouped query heads (GQA).

    Args:
        query: `[Hq, D]` for one decode step, `[Tq, Hq, D]` for one sequence or packed ones, or `[B, Tq, Hq, D]`.
        key: `[Tk, Hk, D]`, or `[B, Tk, Hk, D]` with a batch. `Hq` is any multiple of `Hk`.
        value: Like `key`, with a last dimension `Dv` of its own.
        soft_cap: A score becomes `soft_cap * tanh(score / soft_cap)`. None and 0 mean no cap.
        causal: Query `i` stands at position `p = Tk - Tq + i`, and sees no key after it.
        window: It sees no key before `p - window + 1` either. This needs `causal`.
        scale: Multiplies `query . key`. The default is `D ** -0.5`, but absorbed MLA has none.
        sinks: `[Hq]`, in float32 or the query's dtype: one more logit for each head, with no value.
        cu_seqlens_q: Integers `[B + 1]`, where each packed sequence's queries begin and end. The first need not
            begin at 0.
        cu_seqlens_k: The same for the keys.
        max_q_len: A hint that helps to choose a kernel. A wrong one costs only time.
        max_kv_len: Likewise.
        return_lse: Also return the natural log of the softmax's denominator: float32, `query.shape[:-1]`.
        out: Write the result here.
        key_range: Integers `query.shape[:-2] + (2,)`. A query sees only the keys `start <= j < end`, counted
            within its own sequence and clipped to it.
        alibi_slopes: Float32 `[Hq]`. Adds `-slope * abs(p - j)` to a score, after the cap.
        batch_invariant: A sequence's result has the same bits whatever else is in the batch, and whatever the
            hints say. On `cuda`, `triton` and `cpp`, a token's also has the bits that `paged_attention` gives it.
            This rules out some ways of sharing the work, so it may be slower.

    Returns:
        The output, of shape `query.shape[:-1] + (Dv,)`, or with `return_lse` the pair `(output, lse)`.
        A row that sees no key gives 0. `query`, `key`, `value` and `sinks` have gradients.

    Examples:
        >>> import torch, opreg
        >>> zeros, value = torch.zeros(4, 1, 8), torch.arange(4.0).view(4, 1, 1)  # equal scores give means
        >>> opreg.attention(zeros, zeros, value, causal=True, window=2).flatten().tolist()
        [0.0, 0.5, 1.5, 2.5]
    """
    q, k, v = (x.flatten(0, 1) if x.dim() == 4 else x for x in (query, key, value))
    q = q[None] if q.dim() == 2 else q
    if cu_seqlens_q is not None and cu_seqlens_k is not None:
        q_bounds, k_bounds = cu_seqlens_q.tolist(), cu_seqlens_k.tolist()
        q_bounds, k_bounds = [0, *q_bounds], [k_bounds[0], *k_bounds]  # earlier rows are a sequence without keys
    elif query.dim() == 4:
        q_bounds, k_bounds = ([i * x.shape[1] for i in range(len(x) + 1)] for x in (query, key))
    else:
        q_bounds, k_bounds = [0, len(q)], [0, len(k)]

    result = _Result(q, v.shape[-1])
    if not _rises_from_zero(q_bounds, len(q)) or not _rises_from_zero([0, *k_bounds], len(k)):
        result.invalidate(slice(None))
    else:
        ranges = None if key_range is None else key_range.reshape(-1, 2)
        for rows, keys in zip(_slices(q_bounds), _slices(k_bounds), strict=True):
            mask = Mask(len(q[rows]), len(k[keys]), q.device, causal, window, part(ranges, rows))
            result.put(rows, *_attend(q[rows], k[keys], v[keys], mask, soft_cap, scale, sinks, alibi_slopes))
        padding = slice(q_bounds[-1], None)
        result.put(padding, 0, -torch.inf)
    return result.deliver(query, return_lse, out)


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
    """Compute the gradients of `attention`. Autograd calls this for you.

    Args:
        query: As given to `attention`, and so are the options from `soft_cap` on.
        key: Likewise.
        value: Likewise.
        output: What `attention` returned.
        lse: The log-sum-exp that it returned.
        grad_output: The gradient of `output`.
        grad_lse: That of `lse`, or None for 0.

    Returns:
        The gradients of `query`, `key`, `value` and `sinks`; the last is None without sinks.

    Examples:
        >>> import torch, opreg
        >>> query, key, value = torch.zeros(1, 1, 8), torch.zeros(2, 1, 8), torch.ones(2, 1, 1)
        >>> output, lse = opreg.attention(query, key, value, return_lse=True)
        >>> opreg.attention_backward(query, key, value, output, lse, torch.ones_like(output))[2].flatten()
        tensor([0.5000, 0.5000])
    """
    shared = {"soft_cap": soft_cap, "causal": causal, "window": window, "scale": scale, "key_range": key_range}
    options: dict[str, Any] = shared | {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
    packed = (
        ([0, *bounds.tolist()], len(rows))
        for bounds, rows in ((cu_seqlens_q, query), (cu_seqlens_k, key))
        if bounds is not None
    )
    is_sound = all(_rises_from_zero(*each) for each in packed)
    inputs = [query, key, value] if sinks is None else [query, key, value, sinks[:, None]]
    totals = [x.new_full(x.shape, 0 if is_sound else torch.nan, dtype=torch.float64) for x in inputs]
    for head in range(query.shape[-2] if is_sound and query.numel() else 0):  # one at a time, to bound memory
        kv_head = head // (query.shape[-2] // key.shape[-2])
        heads = (head, kv_head, kv_head, head)
        with torch.inference_mode(False), torch.enable_grad():
            leaves = [
                x.narrow(-2, h, 1).detach().double().requires_grad_() for x, h in zip(inputs, heads, strict=False)
            ]
            q, k, v, *sink = leaves
            slopes = part(alibi_slopes, slice(head, head + 1))
            results = attention(
                q, k, v, sinks=sink[0][0] if sink else None, alibi_slopes=slopes, return_lse=True, **options
            )
            if not results[0].requires_grad:  # every query is padding
                break
            of_output = grad_output.narrow(-2, head, 1).double()
            of_lse = 0 if grad_lse is None else grad_lse.narrow(-1, head, 1)
            # Each score's gradient has a term `grad_output . output`, which acts as a gradient of the lse would.
            # It is that of the given output, rounded as it is, and not of the one computed here.
            rounding = (of_output * (output.narrow(-2, head, 1) - results[0].detach())).sum(dim=-1)
            found = torch.autograd.grad(tuple(results), leaves, (of_output, of_lse - rounding), materialize_grads=True)
        for total, h, gradient in zip(totals, heads, found, strict=False):
            total.narrow(-2, h, 1).add_(gradient)
    grad_query, grad_key, grad_value = (total.to(query.dtype) for total in totals[:3])
    return grad_query, grad_key, grad_value, None if sinks is None else totals[3][:, 0].to(sinks.dtype)


def paged_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    batch: PagedBatch,
    *,
    layout: Literal["NHD", "HND"] = "NHD",
    soft_cap: float | None = None,
    causal: bool = True,
    window: int | None = None,
    scale: float | None = None,
    sinks: Tensor | None = None,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    return_lse: bool = False,
    out: Tensor | None = None,
    key_range: Tensor | None = None,
    tree_mask: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    batch_invariant: bool = False,
    q_scale: float | Tensor | None = None,
    kv_format: KvFormat | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attend from each sequence's new tokens to its keys and values in a paged cache: decode, prefill or any mix.

    Args:
        query: `[T, Hq, D]`: one token for each sequence, or those that `batch.cu_seqlens_q` gives it. It may be
            `float8_e4m3fn` if the caches are.
        key_cache: `[blocks, block_size, Hk, D]`, which already holds the new tokens. It may be float8.
        value_cache: `[blocks, block_size, Hk, Dv]`. It may be a view of `key_cache`, as in DeepSeek's MLA.
        batch: An `opreg.PagedBatch`: the block table, the lengths, and where each sequence's queries lie.
        layout: With "HND", the caches are `[blocks, Hk, block_size, D]`.
        soft_cap: A score becomes `soft_cap * tanh(score / soft_cap)`. None and 0 mean no cap.
        causal: A sequence's last query stands at its last key, and no query sees a key after its own.
        window: A query sees only the last `window` keys up to its own. This needs `causal`.
        scale: Multiplies `query . key`. The default is `D ** -0.5`, but absorbed MLA has none.
        sinks: `[Hq]`, in float32 or the output's dtype: one more logit for each head, with no value.
        k_scale: The scale with which a float8 cache's keys were written.
        v_scale: That of its values.
        return_lse: Also return the natural log of the softmax's denominator: float32 `[T, Hq]`.
        out: Write the result here.
        key_range: Integers `[T, 2]`. A query sees only the keys `start <= j < end` of its sequence.
        tree_mask: Bool `[T, M]`, for a tree of draft tokens. Query `t` sees the `i`-th new token of its sequence
            only if `tree_mask[t, i]`. Earlier keys are unaffected. `M` is at least the most queries of a sequence.
            `window` and `alibi_slopes` count a draft's depth, as if its chain were alone; `key_range` counts keys.
        alibi_slopes: Float32 `[Hq]`. Adds `-slope * abs(p - j)` to a score after the cap, for a query at position `p`.
        batch_invariant: A sequence's result has the same bits whatever else is in the batch, wherever its blocks
            lie, and whatever the hints say. On `cuda`, `triton` and `cpp`, so has a token's, whether it is decoded or
            prefilled. It may be slower.
        q_scale: Only for a float8 query, which stands for `query * q_scale`. A positive number, or a float32 tensor
            `[1]` or `[Hk]`: the query heads of one KV head share a scale. The default is 1.
        kv_format: The format in which the caches were written. They stand for what `kv_cache_read` gives in float32.

    Returns:
        The output `[T, Hq, Dv]`, or with `return_lse` the pair `(output, lse)`. A row that sees no key gives 0.
        It has the query's dtype. For a float8 query it is bfloat16, or float16 if `out` is.

    Examples:
        >>> import torch, opreg
        >>> key_cache, value_cache = torch.zeros(3, 2, 1, 8), torch.arange(6.0).view(3, 2, 1, 1)
        >>> batch = opreg.PagedBatch(block_table=torch.tensor([[2, 0]]), kv_lens=torch.tensor([3]))
        >>> opreg.paged_attention(torch.zeros(1, 1, 8), key_cache, value_cache, batch)  # the mean of 4, 5 and 0
        tensor([[[3.]]])
    """
    key_coding, value_coding = codings(kv_format)
    keys, values = parts_of(key_cache, layout, key_coding), parts_of(value_cache, layout, value_coding)
    num_blocks, block_size = keys[0].shape[:2]
    bounds = list(range(len(query) + 1)) if batch.cu_seqlens_q is None else batch.cu_seqlens_q.tolist()
    dtype = result_dtype(query.dtype, None if out is None else out.dtype)
    result = _Result(query, head_size_of(value_cache, value_coding), dtype)
    if query.itemsize == 1:
        query = dequantised_query(query.double(), q_scale)
    if not _rises_from_zero(bounds, len(query)):
        result.invalidate(slice(None))
        return result.deliver(query, return_lse, out)

    for rows, table, length in zip(_slices(bounds), batch.block_table, batch.kv_lens.tolist(), strict=True):
        queries = len(query[rows])
        if not 0 <= length <= len(table) * block_size or (tree_mask is not None and queries > tree_mask.shape[1]):
            result.invalidate(rows)
            continue
        mask = Mask(queries, length, query.device, causal, window, part(key_range, rows), part(tree_mask, rows))
        tokens = torch.arange(length, device=query.device)
        blocks, offsets = table[tokens // block_size].where(mask.seen_keys(), 0), tokens % block_size
        if ((blocks < 0) | (blocks >= num_blocks)).any():
            result.invalidate(rows)
            continue
        k = rows_at(keys, key_coding, blocks, offsets).float() * per_head(k_scale, query.device)
        v = rows_at(values, value_coding, blocks, offsets).float() * per_head(v_scale, query.device)
        output, lse = _attend(query[rows], k, v, mask, soft_cap, scale, sinks, alibi_slopes)
        result.put(rows, saturated(output, dtype) if kv_format else output, lse)
    result.put(slice(bounds[-1], None), 0, -torch.inf)
    return result.deliver(query, return_lse, out)


def merge_attention(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> tuple[Tensor, Tensor]:
    """Join the results of attention over two disjoint sets of keys, such as a shared prefix and a suffix.

    Args:
        out_a: `[..., H, D]`, the output over the first set.
        lse_a: Its log-sum-exp, float32 `[..., H]`. A row without keys has -inf, or +inf as FlashAttention-2
            marks it, and its output may hold anything.
        out_b: The output over the second set.
        lse_b: Its log-sum-exp.

    Returns:
        The output and the log-sum-exp over both sets.

    Examples:
        >>> import torch, opreg
        >>> lse = torch.zeros(1)  # the two parts weigh the same
        >>> opreg.merge_attention(torch.tensor([[1.0]]), lse, torch.tensor([[3.0]]), lse)
        (tensor([[2.]]), tensor([0.6931]))
    """
    lse_a, lse_b = (lse.masked_fill(lse == torch.inf, -torch.inf) for lse in (lse_a, lse_b))
    lse = torch.logaddexp(lse_a.double(), lse_b.double())

    def share(part: Tensor, part_lse: Tensor) -> Tensor:
        weighted = part.double() * torch.exp(part_lse.double() - lse)[..., None]
        return weighted.masked_fill((part_lse == -torch.inf)[..., None], 0)

    merged = share(out_a, lse_a) + share(out_b, lse_b)
    return merged.to(out_a.dtype).contiguous(), lse.float().contiguous()


def result_dtype(query: torch.dtype, out: torch.dtype | None) -> torch.dtype:
    """That of attention's output, given those of the query and of `out`."""
    if query.itemsize > 1:
        return query
    return torch.float16 if out == torch.float16 else torch.bfloat16


def dequantised_query(query: Tensor, q_scale: float | Tensor | None) -> Tensor:
    """A widened query [T, Hq, D] times its scale, of which there may be one for each KV head."""
    scales = per_head(q_scale, query.device)
    return query * scales.repeat_interleave(query.shape[1] // len(scales), dim=0)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Mask,
    soft_cap: float | None,
    scale: float | None,
    sinks: Tensor | None,
    alibi_slopes: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """One sequence: query [Tq, Hq, D] against key and value [Tk, Hk, D]."""
    (_, num_heads, head_size), num_keys = query.shape, len(key)
    scale = head_size**-0.5 if scale is None else scale
    is_unseen = ~mask.seen_keys()[:, None]
    result = _Result(query, value.shape[-1])
    for rows in mask.chunks():
        is_hidden = ~mask.visible(rows)
        for head in range(num_heads):
            k, v = (x[:, head // (num_heads // key.shape[1])].double().masked_fill(is_unseen, 0) for x in (key, value))
            scores = scale * (query[rows, head].double() @ k.T)
            if soft_cap:
                scores = soft_cap * torch.tanh(scores / soft_cap)
            if alibi_slopes is not None:
                scores = scores - alibi_slopes[head].double() * mask.distances(rows).abs()
            scores = scores.masked_fill(is_hidden, -torch.inf)
            if sinks is not None:
                scores = torch.cat([scores, sinks[head].double().expand(len(scores), 1)], dim=1)
            lse = torch.logsumexp(scores, dim=-1, keepdim=True)
            has_no_weights = lse == -torch.inf if sinks is None else (lse == -torch.inf) | (sinks[head] == torch.inf)
            weights = torch.softmax(scores, dim=-1)[:, :num_keys].masked_fill(has_no_weights, 0)
            result.put((rows, head), weights @ v, lse[:, 0])
    return result.out, result.lse


class _Result:
    """The output and log-sum-exp for a query [T, Hq, D], filled in part by part."""

    def __init__(self, query: Tensor, value_size: int, dtype: torch.dtype | None = None) -> None:
        self.out = query.new_empty(*query.shape[:2], value_size, dtype=dtype)
        self.lse = query.new_empty(query.shape[:2], dtype=torch.float32)

    def put(self, where: slice | tuple[slice, int], out: Tensor | float, lse: Tensor | float) -> None:
        self.out[where], self.lse[where] = out, lse

    def invalidate(self, rows: slice) -> None:
        self.put(rows, torch.nan, torch.nan)

    def deliver(self, query: Tensor, return_lse: bool, out: Tensor | None) -> Tensor | tuple[Tensor, Tensor]:
        result = self.out.view(*query.shape[:-1], self.out.shape[-1])
        result = result if out is None else out.copy_(result)
        return (result, self.lse.view(query.shape[:-1])) if return_lse else result


def _rises_from_zero(bounds: list[int], limit: int) -> bool:
    return bounds[0] == 0 and bounds == sorted(bounds) and bounds[-1] <= limit


def _slices(bounds: list[int]) -> list[slice]:
    return [slice(start, stop) for start, stop in pairwise(bounds)]
