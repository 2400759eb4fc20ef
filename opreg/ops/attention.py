"""`attention`, and what it shares with `paged_attention`."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import opreg_reference
from opreg.call import Call, TensorInfo
from opreg.dtypes import INDICES
from opreg.errors import InvalidInputError
from opreg.ops import gradients
from opreg.ops.cases import attention as cases
from opreg.ops.kv_cache import CacheShape
from opreg.spec import Gradient, OpSpec, Tolerance
from opreg.validation import need, need_dtype, need_shape

HEAD_DIMS = {"query": -2, "sinks": 0, "out": -2, "lse": -1}
MOST_KEYS = 2**30  # for kernels that count positions and rows in 32 bits


@dataclass(frozen=True)
class Extent:
    """What the metadata of a dense or paged call tells of its size."""

    sequences: int
    tokens: int  # of all sequences
    keys: int  # that a sequence has room for
    longest_query: int  # by the hint or, without one, if no sequence is empty
    longest_seen: int  # the most keys that a sequence's queries see, by the hint and the window
    kv_heads: int
    group: int  # query heads for each KV head
    head_size: int
    value_size: int
    block_size: int | None
    stored: torch.dtype

    @classmethod
    def of(cls, call: Call) -> "Extent":
        *lead, heads, head_size = call.query.shape
        tokens = math.prod(lead)
        if batch := call.arguments.get("batch"):
            value, lengths, (sequences, width) = call.value_cache, batch, batch.block_table.shape
            _, block_size, kv_heads, _ = CacheShape.of(value, call.layout)
            keys = width * block_size
        else:
            value, lengths, block_size = call.value, call, None
            keys, kv_heads, _ = value.shape[-3:]
            sequences = call.cu_seqlens_q.numel() - 1 if call.cu_seqlens_q else math.prod(lead[:-1])
        queries = tokens // max(sequences, 1)
        if lengths.cu_seqlens_q:
            queries = min(tokens, lengths.max_q_len or max(tokens - sequences + 1, 1))
        seen = min(keys, lengths.max_kv_len or keys, (call.window or keys) + queries)
        sizes = kv_heads, heads // kv_heads, head_size, value.shape[-1], block_size
        return cls(sequences, tokens, keys, queries, seen, *sizes, value.dtype)

    def excess(self) -> str | None:
        """Why a kernel that counts in 32 bits must decline."""
        if max(self.keys, self.tokens * self.kv_heads * self.group) > MOST_KEYS:
            return f"takes at most {MOST_KEYS} keys in a sequence, and as many query heads in a call"
        return None


def validate_options(call: Call, kv_heads: int, value_size: int) -> None:
    query, cap, scale, window = call.query, call.soft_cap, call.scale, call.window
    heads = query.shape[-2]
    need(heads > 0 and heads % kv_heads == 0, "query", query, f"a multiple of the keys' {kv_heads} heads")
    need(cap is None or 0 <= cap < math.inf, "soft_cap", cap, "positive and finite, or 0 or None for no cap")
    need(scale is None or math.isfinite(scale), "scale", scale, "finite")
    need(window is None or window > 0, "window", window, "positive, or None for no window")
    need(window is None or call.causal, "window", window, "None unless causal=True")
    if call.sinks:
        need_dtype("sinks", call.sinks, torch.float32, call.dtype)
        need_shape("sinks", call.sinks, heads)
    if call.out:
        need_dtype("out", call.out, call.dtype)
        need_shape("out", call.out, *query.shape[:-1], value_size)


def validate_indices(name: str, indices: TensorInfo, *shape: int | str) -> None:
    need_dtype(name, indices, *INDICES)
    need_shape(name, indices, *shape)


def validate_hints(**hints: int | None) -> None:
    for name, hint in hints.items():
        need(hint is None or hint >= 0, name, hint, "0 or more")


def first_bad_bound(bounds: Tensor, rows: int) -> int | None:
    """Where `bounds` fail to rise from 0 to at most `rows`. This reads them on the host."""
    ends = bounds.tolist()
    return next((i for i, end in enumerate(ends) if not ((ends[i - 1] <= end <= rows) if i else end == 0)), None)


def check_bounds(name: str, bounds: Tensor, rows: int) -> None:
    if (index := first_bad_bound(bounds, rows)) is not None:
        end = int(bounds[index])
        raise InvalidInputError(f"{name}[{index}] is {end}, but {name} must rise from 0 to at most {rows}")


def tolerance(call: Call, output: str) -> Tolerance:
    """16-bit kernels round the softmax's weights as well as the result; float32 ones sum many terms."""
    eps = max(torch.finfo(call.dtype).eps, 5e-5)
    return Tolerance(rtol=1e-5, atol=eps) if output == "lse" else Tolerance(rtol=2 * eps)


def allocate(query: Tensor, value: Tensor, return_lse: bool) -> Tensor | tuple[Tensor, Tensor]:
    out = query.new_empty(*query.shape[:-1], value.shape[-1])
    return (out, query.new_empty(query.shape[:-1], dtype=torch.float32)) if return_lse else out


def _validate(call: Call) -> None:
    query, key, value = call.query, call.key, call.value
    need(query.ndim in (2, 3, 4), "query", query, "of shape [Hq, D], [Tq, Hq, D] or [B, Tq, Hq, D]")
    need_dtype("key", key, call.dtype)
    need_dtype("value", value, call.dtype)
    need_shape("key", key, *query.shape[:-3], "Tk", "Hk", query.shape[-1])
    need_shape("value", value, *key.shape[:-1], "Dv")
    for name, tensor in (("key", key), ("value", value)):
        need(min(tensor.shape[-2:]) > 0, name, tensor, "of at least one head and one lane")
    validate_options(call, key.shape[-2], value.shape[-1])
    validate_hints(max_q_len=call.max_q_len, max_kv_len=call.max_kv_len)
    if call.cu_seqlens_q or call.cu_seqlens_k:
        for name in ("cu_seqlens_q", "cu_seqlens_k"):
            need(call.arguments[name], name, None, "given too, for packed sequences")
        need(query.ndim == 3, "query", query, "of shape [Tq, Hq, D] with cu_seqlens_q")
        validate_indices("cu_seqlens_q", call.cu_seqlens_q, "B + 1")
        need(call.cu_seqlens_q.numel() > 0, "cu_seqlens_q", call.cu_seqlens_q, "of shape [B + 1]")
        validate_indices("cu_seqlens_k", call.cu_seqlens_k, *call.cu_seqlens_q.shape)


def _check_indices(
    query: Tensor, key: Tensor, cu_seqlens_q: Tensor | None, cu_seqlens_k: Tensor | None, **_: Any
) -> None:
    if cu_seqlens_q is not None and cu_seqlens_k is not None:
        check_bounds("cu_seqlens_q", cu_seqlens_q, query.shape[0])
        check_bounds("cu_seqlens_k", cu_seqlens_k, key.shape[0])


ATTENTION = OpSpec(
    "attention",
    opreg_reference.attention,
    primary="query",
    cases=cases.ATTENTION,
    validate=_validate,
    check_indices=_check_indices,
    results=("out", "lse"),
    tolerance=tolerance,
    required=("causal",),
    features={"value_size": lambda call: call.key.shape[-1] != call.value.shape[-1]},
    tokens=lambda call: math.prod(call.query.shape[:-2]),
    workload=cases.workload,
    allocate=lambda query, value, return_lse, **_: allocate(query, value, return_lse),
    gradient=Gradient(("query", "key", "value", "sinks"), gradients.of_attention),
    head_dims=lambda arguments: HEAD_DIMS | {"key": -2, "value": -2},
)
