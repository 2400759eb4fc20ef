"""`attention`, its backward pass, `paged_attention` and `merge_attention`."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import opreg_reference
from opreg.core.call import LONGEST_DECODE, Call, Phase, TensorInfo
from opreg.core.dtypes import FLOATS, INDICES
from opreg.core.spec import Arguments, Gradient, OpSpec, Tolerance
from opreg.core.validation import FLOAT32, need, need_dtype, need_shape
from opreg.ops.attention import indices
from opreg.ops.attention.batch import PagedBatch
from opreg.ops.attention.cases import backward, dense, merge, paged
from opreg.ops.attention.shapes import Extent, result_of
from opreg.ops.kv_cache import spec as kv_cache
from opreg.ops.kv_cache.shapes import CacheShape
from opreg_reference.attention import result_dtype

DIFFERENTIABLE = ("query", "key", "value", "sinks")
FLOAT8_QUERY = torch.float8_e4m3fn
HEAD_DIMS = {"query": -2, "sinks": 0, "alibi_slopes": 0, "out": -2, "lse": -1}
SMALLEST_LATENT = 256  # of released MLA models, MiniCPM3's among them


def validate_options(call: Call, kv_heads: int, value_size: int) -> None:
    query, cap, scale, window = call.query, call.soft_cap, call.scale, call.window
    heads = query.shape[-2]
    need(heads > 0 and heads % kv_heads == 0, "query", query, "a multiple of the keys' {} heads", kv_heads)
    is_cap = not cap or FLOAT32.tiny <= cap <= FLOAT32.max
    need(is_cap, "soft_cap", cap, "a positive, finite float32, or 0 or None for no cap")
    need(scale is None or abs(scale) <= FLOAT32.max, "scale", scale, "a finite float32")
    need(window is None or window > 0, "window", window, "positive, or None for no window")
    need(window is None or call.causal, "window", window, "None unless causal=True")
    if call.sinks:
        need_dtype("sinks", call.sinks, torch.float32, result_of(call))
        need_shape("sinks", call.sinks, heads)
    if call.key_range:
        validate_indices("key_range", call.key_range, *query.shape[:-2], 2)
    if call.alibi_slopes:
        need_dtype("alibi_slopes", call.alibi_slopes, torch.float32)
        need_shape("alibi_slopes", call.alibi_slopes, heads)
    for name in ("out", "output", "grad_output"):
        if rows := call.arguments.get(name):
            need_dtype(name, rows, result_of(call))
            need_shape(name, rows, *query.shape[:-1], value_size)


def _need_scale_for_mla(call: Call, key: TensorInfo, value: TensorInfo, token_dim: int, head_dim: int) -> None:
    """Absorbed MLA's values are the start of its keys. A call's metadata has no addresses, so two signs must agree.

    Ordinary heads with narrower values, such as 192 and 128, may show any one of them.
    """
    size, latent = key.shape[-1], value.shape[-1]
    if call.scale is not None or latent >= size:
        return
    has_one_head = key.shape[head_dim] == 1 or key.stride(head_dim) == 0
    row_stride = key.stride(token_dim) if has_one_head else min(key.stride(token_dim), key.stride(head_dim))
    is_view = value.strides == key.strides and size <= row_stride < size + latent  # no room for values beside keys
    needed = (
        "given for absorbed MLA, which keys of {} with values of {} suggest. A model's scale is that of its heads "
        "before absorption: (qk_nope_head_dim + qk_rope_head_dim) ** -0.5, which is 192 ** -0.5 for DeepSeek, times "
        "RotaryEmbedding.softmax_multiplier. If these are ordinary heads, pass scale={} ** -0.5"
    )
    signs = (has_one_head, is_view, latent >= SMALLEST_LATENT)
    need(sum(map(bool, signs)) < 2, "scale", None, needed, size, latent, size)


def validate_indices(name: str, tensor: TensorInfo, *shape: int | str) -> None:
    need_dtype(name, tensor, *INDICES)
    need_shape(name, tensor, *shape)


def validate_hints(**hints: int | None) -> None:
    for name, hint in hints.items():
        need(hint is None or hint >= 0, name, hint, "0 or more")


def _epsilon(call: Call) -> float:
    """float32 kernels sum many terms, and cannot keep float32's own.

    A packed cache's values are no 16-bit numbers, so a kernel that multiplies in 16 bits rounds them too.
    """
    return max(torch.finfo(result_of(call)).eps * (2 if call.arguments.get("kv_format") else 1), 5e-5)


def tolerance(call: Call, output: str) -> Tolerance:
    """16-bit kernels round the softmax's weights as well as the result."""
    return Tolerance(rtol=1e-5, atol=_epsilon(call)) if output == "lse" else Tolerance(rtol=2 * _epsilon(call))


def allocate(
    query: Tensor, value_size: int, return_lse: bool, out: Tensor | None = None
) -> Tensor | tuple[Tensor, Tensor]:
    dtype = result_dtype(query.dtype, None if out is None else out.dtype)
    out = query.new_empty(*query.shape[:-1], value_size, dtype=dtype)
    return (out, query.new_empty(query.shape[:-1], dtype=torch.float32)) if return_lse else out


def _validate_dense(call: Call) -> None:
    query, key, value = call.query, call.key, call.value
    need(query.ndim in (2, 3, 4), "query", query, "of shape [Hq, D], [Tq, Hq, D] or [B, Tq, Hq, D]")
    need_dtype("key", key, call.dtype)
    need_dtype("value", value, call.dtype)
    need_shape("key", key, *query.shape[:-3], "Tk", "Hk", query.shape[-1])
    need_shape("value", value, *key.shape[:-1], "Dv")
    for name, tensor in (("key", key), ("value", value)):
        need(all(size > 0 for size in tensor.shape[-2:]), name, tensor, "of at least one head and one element")
    validate_options(call, key.shape[-2], value.shape[-1])
    _need_scale_for_mla(call, key, value, -3, -2)
    validate_hints(max_q_len=call.max_q_len, max_kv_len=call.max_kv_len)
    if call.cu_seqlens_q or call.cu_seqlens_k:
        for name in ("cu_seqlens_q", "cu_seqlens_k"):
            need(call.arguments[name], name, None, "given too, for packed sequences")
        need(query.ndim == 3, "query", query, "of shape [Tq, Hq, D] with cu_seqlens_q")
        validate_indices("cu_seqlens_q", call.cu_seqlens_q, "B + 1")
        need(call.cu_seqlens_q.numel() > 0, "cu_seqlens_q", call.cu_seqlens_q, "of shape [B + 1]")
        validate_indices("cu_seqlens_k", call.cu_seqlens_k, *call.cu_seqlens_q.shape)


def _gradients(
    forward: Callable[..., Any], arguments: Arguments, gradients: Mapping[str, Tensor], backward: Callable[..., Any]
) -> Any:
    """Every option is passed on, so the backward operator cannot miss a new one in silence."""
    options = {name: value for name, value in arguments.items() if name not in ("return_lse", "out")}
    output, lse = forward(**options, return_lse=True)
    grad_lse = gradients["lse"] if arguments["return_lse"] else None
    return backward(**options, output=output, lse=lse, grad_output=gradients["out"], grad_lse=grad_lse)


def _phase(call: Call) -> Phase:
    return "decode" if Extent.of(call).longest_query <= LONGEST_DECODE else "prefill"


ATTENTION = OpSpec(
    "attention",
    opreg_reference.attention,
    primary="query",
    cases=dense.ATTENTION,
    validate=_validate_dense,
    check_indices=indices.check_dense,
    results=("out", "lse"),
    tolerance=tolerance,
    required=("causal",),
    features={"value_size": lambda call: call.key.shape[-1] != call.value.shape[-1]},
    tokens=lambda call: math.prod(call.query.shape[:-2]),
    phase=_phase,
    workload=dense.workload,
    allocate=lambda query, value, return_lse, **_: allocate(query, value.shape[-1], return_lse),
    gradient=Gradient(DIFFERENTIABLE, _gradients, backward="attention_backward", reuses={"return_lse": True}),
    head_dims=lambda arguments: HEAD_DIMS | {"key": -2, "value": -2},
    symbolic=True,
)


def _validate_backward(call: Call) -> None:
    _validate_dense(call)
    for name in ("lse", "grad_lse"):
        if rows := call.arguments[name]:
            need_dtype(name, rows, torch.float32)
            need_shape(name, rows, *call.query.shape[:-1])


def _allocate_gradients(**arguments: Any) -> tuple[Tensor | None, ...]:
    return tuple(None if (x := arguments[name]) is None else x.new_empty(x.shape) for name in DIFFERENTIABLE)


ATTENTION_BACKWARD = replace(
    ATTENTION,
    name="attention_backward",
    reference=opreg_reference.attention_backward,
    cases=backward.ATTENTION_BACKWARD,
    validate=_validate_backward,
    results=[f"grad_{name}" for name in DIFFERENTIABLE],
    # `atol` is for gradients that cancel to 0.
    tolerance=lambda call, output: Tolerance(rtol=4 * _epsilon(call), atol=_epsilon(call)),
    workload=None,
    allocate=_allocate_gradients,
    gradient=None,
    head_dims=None,
    is_backward=True,
)


def _validate_float8_query(call: Call) -> None:
    if call.dtype != FLOAT8_QUERY:
        need(call.q_scale is None, "q_scale", call.q_scale, "None: only a float8 query has a scale")
        return
    needed = "float8_e4m3fn, as the query is; for this cache, pass a query that is not float8"
    need(call.key_cache.dtype == FLOAT8_QUERY, "key_cache", call.key_cache, needed)
    if call.out:
        need_dtype("out", call.out, torch.bfloat16, torch.float16)


def _validate_paged(call: Call) -> None:
    batch = call.batch
    need_shape("query", call.query, "T", "Hq", "D")
    _validate_float8_query(call)
    cache = kv_cache.validate_caches(call, "Hk", call.query.shape[-1], "Dv")
    kv_cache.validate_scale(call, "q_scale", call.query, cache.heads)
    validate_options(call, cache.heads, CacheShape.of_values(call.arguments).head_size)
    if not call.kv_format:
        _need_scale_for_mla(call, call.key_cache, call.value_cache, *((1, 2) if call.layout == "NHD" else (2, 1)))
    if call.tree_mask:
        need_dtype("tree_mask", call.tree_mask, torch.bool)
        need_shape("tree_mask", call.tree_mask, call.query.shape[0], "M")
    validate_hints(max_q_len=batch.max_q_len, max_kv_len=batch.max_kv_len)
    validate_indices("batch.block_table", batch.block_table, "B", "max_blocks")
    sequences = batch.block_table.shape[0]
    validate_indices("batch.kv_lens", batch.kv_lens, sequences)
    if batch.cu_seqlens_q:
        validate_indices("batch.cu_seqlens_q", batch.cu_seqlens_q, sequences + 1)
    else:
        needed = "one token for each of the {} sequences, or come with batch.cu_seqlens_q"
        need(call.query.shape[0] == sequences, "query", call.query, needed, sequences)


PAGED_ATTENTION = OpSpec(
    "paged_attention",
    opreg_reference.paged_attention,
    primary="query",
    cases=paged.PAGED_ATTENTION,
    dtypes=(*FLOATS, FLOAT8_QUERY),
    opt_in_dtypes=[FLOAT8_QUERY],
    validate=_validate_paged,
    check_indices=indices.check_paged,
    results=("out", "lse"),
    tolerance=tolerance,
    required=("causal",),
    features={"value_size": kv_cache.caches_differ_in_size},
    phase=_phase,
    workload=paged.workload,
    allocate=lambda query, return_lse, out, **rest: allocate(
        query, CacheShape.of_values(rest).head_size, return_lse, out
    ),
    out_sets_dtype=lambda arguments: (
        (arguments["query"].dtype, arguments["out"].dtype) == (FLOAT8_QUERY, torch.float16)
    ),
    head_dims=lambda arguments: HEAD_DIMS | {"q_scale": 0} | kv_cache.cache_head_dims(arguments),
    bundles={"batch": PagedBatch},
    later_options=["kv_format"],
    symbolic=True,
)


def _validate_merge(call: Call) -> None:
    shape = call.out_a.shape
    need(len(shape) >= 2 and shape[-1] > 0, "out_a", call.out_a, "of shape [..., H, D]")
    need_dtype("out_b", call.out_b, call.dtype)
    need_shape("out_b", call.out_b, *shape)
    for name in ("lse_a", "lse_b"):
        need_dtype(name, call.arguments[name], torch.float32)
        need_shape(name, call.arguments[name], *shape[:-1])


MERGE_ATTENTION = OpSpec(
    "merge_attention",
    opreg_reference.merge_attention,
    primary="out_a",
    cases=merge.MERGE_ATTENTION,
    validate=_validate_merge,
    results=("out", "lse"),
    tolerance=tolerance,
    tokens=lambda call: math.prod(call.out_a.shape[:-2]),
    workload=merge.workload,
    allocate=lambda out_a, **_: allocate(out_a, out_a.shape[-1], return_lse=True),
    head_dims=lambda arguments: HEAD_DIMS | {"out_a": -2, "out_b": -2, "lse_a": -1, "lse_b": -1},
    symbolic=True,
)
