"""What the one kernel behind `rope`, `mrope`, `kv_cache_write` and `rope_kv_write` is specialised on."""

import torch

from opreg import Call
from opreg.kit import CacheShape
from opreg_native import formats


def defines(call: Call) -> dict[str, object]:
    """The macros of a build. Counts of tokens and heads are not among them."""
    given = call.arguments.get
    table, cache = given("cos_sin_cache"), given("value_cache")
    has_axes = given("sections") is not None and call.positions.ndim > 1
    _, height, width = call.sections if has_axes else (0, 0, 0)
    return {
        "dtype": call.dtype,
        **formats.defines(cache.dtype if cache else call.dtype, given("kv_format")),
        "table_dtype": table.dtype if table else torch.float32,
        "head_size": int(call.head_size if table else call.key.shape[-1]),
        "value_size": int(CacheShape.of_values(call.arguments).head_size) if cache else 0,
        "rotary_dim": int(table.shape[1]) if table else 0,
        "neox": given("is_neox", True),
        "inplace": given("inplace", True),
        "norm": bool(given("q_norm") or given("k_norm")),
        "axes": 3 if has_axes else 1,
        "height": height,
        "width": width,
        "interleaved": has_axes and call.interleaved,
    }
