"""`mla_cache_write` and `rope_mla_write`. The preamble kernel takes the rotary key as key, and the latent as value."""

from dataclasses import replace
from functools import partial

from torch import Tensor

from opreg import Call
from opreg_triton import claims
from opreg_triton.preamble import Part, Plan
from opreg_triton.views import Heads, cache_scale, optional_vector, token_heads


def _prepare(op: str, call: Call) -> Plan:
    as_kv_write = {
        "query": call.arguments.get("query_pe"),
        "key": call.key_pe,
        "value": call.latent,
        "head_size": call.key_pe.shape[1],
        "value_cache": replace(call.cache, shape=(*call.cache.shape[:2], 1, call.latent.shape[1])),
        "layout": "NHD",
        "kv_format": None,
    }
    return Plan(replace(call, arguments={**call.arguments, **as_kv_write}), op)


implement = partial(claims.implement, features=["strided", "float8_cache"], same_bits=True, marks_skips=True)


@implement("mla_cache_write", prepare=partial(_prepare, "mla_cache_write"))
def mla_cache_write(
    plan: Plan,
    latent: Tensor,
    key_pe: Tensor,
    cache: Tensor,
    slot_mapping: Tensor,
    *,
    scale: float | Tensor | None = None,
) -> None:
    plan.run(None, *_parts(plan, latent, key_pe, cache, None, scale), slots=slot_mapping)


@implement("rope_mla_write", prepare=partial(_prepare, "rope_mla_write"))
def rope_mla_write(
    plan: Plan,
    positions: Tensor,
    query_pe: Tensor,
    latent: Tensor,
    key_pe: Tensor,
    cos_sin_cache: Tensor,
    cache: Tensor,
    slot_mapping: Tensor,
    *,
    is_neox: bool = False,
    norm: Tensor | None = None,
    eps: float = 1e-6,
    scale: float | Tensor | None = None,
) -> None:
    query = token_heads(query_pe, 1, plan.head_size)
    key, value = _parts(plan, latent, key_pe, cache, norm, scale)
    plan.run(Part(query, query), key, value, positions=positions, table=cos_sin_cache, slots=slot_mapping)


def _parts(
    plan: Plan, latent: Tensor, key_pe: Tensor, cache: Tensor, norm: Tensor | None, scale: float | Tensor | None
) -> tuple[Part, Part]:
    block, row, element = cache.stride()
    keys = Heads(cache[..., plan.value_size :], block, row, 0, element)
    values = Heads(cache, block, row, 0, element)
    return (
        Part(token_heads(key_pe, 1, plan.head_size), keys, (), cache_scale(scale)),
        Part(token_heads(latent, 1, plan.value_size), values, optional_vector(norm), cache_scale(scale)),
    )
