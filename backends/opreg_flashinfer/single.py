"""Attention over one sequence, on the kernels that need no plan."""

from typing import Any

import torch
from torch import Tensor

from opreg_flashinfer import library
from opreg_flashinfer.planning import DECODE, FA2, Scoring, keyless


def attend(
    kernel: str, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring, return_lse: bool
) -> tuple[Tensor, Any]:
    """query [Tq, Hq, D], key and value [Tk, Hk, D] -> the result and, if asked for, its lse."""
    if scoring.window:  # the kernels would read the keys before the window, which may hold anything
        first_seen = max(0, len(key) - len(query) - scoring.window + 1)
        key, value = key[first_seen:], value[first_seen:]
    if len(key) == 0 or len(query) == 0:
        return keyless(query)
    if scoring.causal and len(query) > len(key):  # the kernels refuse rows without keys
        out, lse = keyless(query)
        rows = slice(-len(key), None)
        out[rows], lse[rows] = attend(kernel, query[rows], key, value, scoring, return_lse=True)
        return out, lse
    if kernel == FA2 and len(query) > 1 and query[0].numel() > library.TOKEN_ELEMENTS:
        return _attend_in_halves(query, key, value, scoring)
    flashinfer, options = library.flashinfer(), scoring.options() | {"return_lse": return_lse}
    if kernel == DECODE:
        result = flashinfer.single_decode_with_kv_cache(query[0], key, value, **options)
    else:
        result = flashinfer.single_prefill_with_kv_cache(
            query, key, value, causal=scoring.causal, backend=kernel, **options
        )
    return (result[0], result[1].mul_(library.LN_2)) if return_lse else (result, None)


def _attend_in_halves(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> tuple[Tensor, Tensor]:
    """Half of the heads at a time. After splitting the keys, FA2 combines all heads of a token in one thread block."""
    heads, kv_heads = query.shape[1], key.shape[1]
    if kv_heads == 1:
        halves = [(rows, key, value) for rows in query.tensor_split(2, dim=1)]
    else:
        cut = kv_heads // 2
        query_cut = cut * (heads // kv_heads)
        halves = [
            (query[:, :query_cut], key[:, :cut], value[:, :cut]),
            (query[:, query_cut:], key[:, cut:], value[:, cut:]),
        ]
    outs, lses = zip(*(attend(FA2, *half, scoring, return_lse=True) for half in halves), strict=True)
    return torch.cat(outs, dim=1), torch.cat(lses, dim=1)
