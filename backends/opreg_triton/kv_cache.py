"""`kv_cache_write` and `rope_kv_write`. The plan holds the format, and the options of the norm and the rotation."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from opreg.kit import KvFormat
from opreg_triton import claims
from opreg_triton.preamble import Part, Plan
from opreg_triton.views import cache_heads, cache_scale, optional_vector, token_heads

implement = partial(
    claims.implement, features=["strided", "float8_cache", "value_size"], same_bits=True, marks_skips=True
)


@implement("kv_cache_write", prepare=partial(Plan, op="kv_cache_write"))
def kv_cache_write(
    plan: Plan,
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    *,
    layout: str = "NHD",
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    kv_format: KvFormat | None = None,
) -> None:
    plan.run(
        None,
        Part(token_heads(key, 1, plan.head_size), cache_heads(key_cache, layout), (), cache_scale(k_scale)),
        Part(token_heads(value, 1, plan.value_size), cache_heads(value_cache, layout), (), cache_scale(v_scale)),
        slots=slot_mapping,
    )


@implement("rope_kv_write", prepare=partial(Plan, op="rope_kv_write"))
def rope_kv_write(
    plan: Plan,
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
    weight_offset: float = 0.0,
    layout: str = "NHD",
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    kv_format: KvFormat | None = None,
) -> None:
    query_heads = token_heads(query, 1, plan.head_size)
    plan.run(
        Part(query_heads, query_heads, optional_vector(q_norm)),
        Part(
            token_heads(key, 1, plan.head_size),
            cache_heads(key_cache, layout),
            optional_vector(k_norm),
            cache_scale(k_scale),
        ),
        Part(token_heads(value, 1, plan.value_size), cache_heads(value_cache, layout), (), cache_scale(v_scale)),
        positions=positions,
        table=cos_sin_cache,
        slots=slot_mapping,
    )
