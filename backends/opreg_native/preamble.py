"""`rope`, `mrope`, `kv_cache_write` and `rope_kv_write` as calls of one native kernel: see preamble.h."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opreg import Call, registry
from opreg.kit.kernel import Kernel

Scale = float | Tensor | None

_new = partial(torch.empty_like, memory_format=torch.contiguous_format)


def register(backend: str, device: str, **claims: Any) -> None:
    """Implement all four operators. `prepare`, among the claims, returns the kernel."""
    for function in (rope, mrope, kv_cache_write, rope_kv_write):
        registry.implement(
            function.__name__,
            backend=backend,
            devices=[device],
            features=["strided"] + ["float8_cache", "value_size"] * function.__name__.endswith("write"),
            graph_safe=True,
            same_bits=True,
            rechecks=True,
            **claims,
        )(function)


def defines(call: Call) -> dict[str, object]:
    """What a build is specialised on. Counts of tokens and heads are not."""
    given = call.arguments.get
    table, cache = given("cos_sin_cache"), given("value_cache")
    has_axes = given("sections") is not None and call.positions.ndim > 1
    _, height, width = call.sections if has_axes else (0, 0, 0)
    return {
        "dtype": call.dtype,
        "cache_dtype": cache.dtype if cache else call.dtype,
        "table_dtype": table.dtype if table else torch.float32,
        "head_size": call.head_size if table else call.key.shape[-1],
        "value_size": cache.shape[-1] if cache else 0,
        "rotary_dim": table.shape[1] if table else 0,
        "neox": given("is_neox", True),
        "inplace": given("inplace", True),
        "norm": bool(given("q_norm") or given("k_norm")),
        "axes": 3 if has_axes else 1,
        "height": height,
        "width": width,
        "interleaved": has_axes and call.interleaved,
    }


def rope(
    kernel: Kernel,
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool = True,
    *,
    inplace: bool = False,
) -> Any:
    if inplace:
        return (query, key) if kernel(positions, cos_sin_cache, query, key) else NotImplemented
    results = _new(query), None if key is None else _new(key)
    return results if kernel(positions, cos_sin_cache, query, key, *results) else NotImplemented


def mrope(
    kernel: Kernel,
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool = True,
    *,
    sections: Sequence[int],
    interleaved: bool = False,
    inplace: bool = False,
) -> Any:
    return rope(kernel, positions, query, key, head_size, cos_sin_cache, inplace=inplace)


def kv_cache_write(
    kernel: Kernel,
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    *,
    layout: str = "NHD",
    k_scale: Scale = None,
    v_scale: Scale = None,
) -> Any:
    write = key_cache, value, value_cache, slot_mapping, layout == "HND", k_scale, v_scale
    return None if kernel(None, None, None, key, None, *write) else NotImplemented


def rope_kv_write(
    kernel: Kernel,
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    head_size: int,
    cos_sin_cache: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    *,
    is_neox: bool = True,
    sections: Sequence[int] | None = None,
    interleaved: bool = False,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    eps: float = 1e-6,
    layout: str = "NHD",
    k_scale: Scale = None,
    v_scale: Scale = None,
) -> Any:
    write = key_cache, value, value_cache, slot_mapping, layout == "HND", k_scale, v_scale
    ran = kernel(positions, cos_sin_cache, query, key, None, *write, q_norm, k_norm, eps)
    return None if ran else NotImplemented
