"""`attention`, `paged_attention` and `merge_attention`."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from opreg import Call, PagedBatch, kit, registry
from opreg_triton import attention_plan, launch, target
from opreg_triton.attention_plan import Lengths, PagedPlans, Plan
from opreg_triton.launch import Kernel
from opreg_triton.tiling import ceil_div, power_of_two
from opreg_triton.traits import MergeTwoTraits
from opreg_triton.views import UNSCALED, Heads, cache_heads, cache_scale, indices, token_heads, vector

Result = Tensor | tuple[Tensor, Tensor]


@registry.implement(
    "attention",
    backend="triton",
    devices=target.DEVICES,
    dtypes=kit.FLOATS,
    features=["strided", "value_size"],
    graph_safe=True,
    same_bits=True,
    symbolic=True,
    declines=attention_plan.declines,
    prepare=Plan,
)
def attention(
    plan: Plan,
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
) -> Result:
    """The plan holds `soft_cap`, `causal`, `window`, `scale` and `batch_invariant`."""
    *token_shape, heads, _ = query.shape
    if out is None:
        out = query.new_empty(*token_shape, heads, plan.value_size)
    lse = query.new_empty((*token_shape, heads), dtype=torch.float32) if return_lse else None
    key_shape = key.shape
    sequences = math.prod(token_shape[:-1]) if cu_seqlens_q is None else cu_seqlens_q.numel()  # with the leading rows
    keys = (
        token_heads(key, len(key_shape) - 2, 0),
        token_heads(value, len(key_shape) - 2, 0),
        UNSCALED,
        UNSCALED,
        UNSCALED,
        *indices(cu_seqlens_q),
        *indices(cu_seqlens_k),
        *indices(None),  # no kv_lens
        *indices(None),  # no block table
    )
    options = (
        None if sinks is None else vector(sinks),
        None if key_range is None else token_heads(key_range, len(token_shape), 0),
        None,  # no tree
        None if alibi_slopes is None else vector(alibi_slopes),
    )
    plan.run(
        token_heads(query, len(token_shape), 0),
        token_heads(out, len(token_shape), 0),
        lse,
        keys,
        options,
        Lengths(sequences, math.prod(token_shape), key_shape[-3], cu_seqlens_q is not None, max_q_len, max_kv_len),
    )
    return out if lse is None else (out, lse)


@registry.implement(
    "paged_attention",
    backend="triton",
    devices=target.DEVICES,
    dtypes=[*kit.FLOATS, torch.float8_e4m3fn],
    features=["strided", "float8_cache", "value_size"],
    graph_safe=True,
    same_bits=True,
    symbolic=True,
    declines=attention_plan.declines,
    prepare=PagedPlans,
)
def paged_attention(
    plans: PagedPlans,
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
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    return_lse: bool = False,
    out: Tensor | None = None,
    key_range: Tensor | None = None,
    tree_mask: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    batch_invariant: bool = False,
    q_scale: float | Tensor | None = None,
    kv_format: kit.KvFormat | None = None,
) -> Result:
    """The plan holds `soft_cap`, `causal`, `window`, `scale`, `batch_invariant` and `kv_format`."""
    plan = plans.of(key_cache, value_cache)
    tokens, heads, _ = query.shape
    if out is None:
        out = query.new_empty(tokens, heads, plan.value_size, dtype=plan.result)
    lse = query.new_empty((tokens, heads), dtype=torch.float32) if return_lse else None
    table = batch.block_table
    sequences, width = table.shape
    table_stride, entry_stride = table.stride()
    is_packed = batch.cu_seqlens_q is not None
    keys = (
        cache_heads(key_cache, layout),
        cache_heads(value_cache, layout),
        cache_scale(q_scale),
        cache_scale(k_scale),
        cache_scale(v_scale),
        *indices(batch.cu_seqlens_q),
        *indices(None),  # no bounds of keys
        *indices(batch.kv_lens),
        table,
        entry_stride,
    )
    lengths = Lengths(
        sequences,
        tokens,
        width * plan.block_size,
        is_packed,
        batch.max_q_len,
        batch.max_kv_len,
        key_cache.shape[0],
        table_stride,
        0 if tree_mask is None else tree_mask.shape[1],
    )
    options = (
        None if sinks is None else vector(sinks),
        None if key_range is None else _by_sequence(key_range[:, None], is_packed),
        None if tree_mask is None else _by_sequence(tree_mask[:, None], is_packed),
        None if alibi_slopes is None else vector(alibi_slopes),
    )
    plan.run(_by_sequence(query, is_packed), _by_sequence(out, is_packed), lse, keys, options, lengths)
    return out if lse is None else (out, lse)


def _by_sequence(rows: Tensor, is_packed: bool) -> Heads:
    """Packed tokens all belong to outer index 0. Otherwise each token is a sequence of its own."""
    token, head, element = rows.stride()
    return Heads(rows, 0, token, head, element) if is_packed else Heads(rows, token, 0, head, element)


@dataclass(frozen=True)
class MergePlan:
    kernel: Kernel
    program_rows: int

    @classmethod
    def of(cls, call: Call) -> "MergePlan":
        heads, size = map(int, call.out_a.shape[-2:])
        device = target.of(call.device)
        traits = MergeTwoTraits(device.sm, heads, size, program_rows=max(1, 1024 // power_of_two(size)))
        return cls(launch.kernel(device, "merge_two", traits, enable_fp_fusion=True), traits.program_rows)


@registry.implement(
    "merge_attention",
    backend="triton",
    devices=target.DEVICES,
    dtypes=kit.FLOATS,
    features=["strided"],
    graph_safe=True,
    same_bits=True,
    symbolic=True,
    declines=target.declines,
    prepare=MergePlan.of,
)
def merge_attention(
    plan: MergePlan, out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor
) -> tuple[Tensor, Tensor]:
    *token_shape, heads, size = out_a.shape
    tokens = math.prod(token_shape)

    def by_token(part: Tensor, elements: int) -> Heads:
        return token_heads(part.reshape(tokens, heads, elements), 1, elements)

    out = out_a.new_empty(out_a.shape)
    lse = lse_a.new_empty(lse_a.shape)
    parts = (by_token(out_a, size), by_token(lse_a, 1), by_token(out_b, size), by_token(lse_b, 1))
    plan.kernel.launch(ceil_div(tokens * heads, plan.program_rows), (*parts, out, lse), (tokens * heads,))
    return out, lse
