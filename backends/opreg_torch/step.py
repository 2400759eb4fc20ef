"""Finding and filling the slots of a step's new tokens. The reference's index arithmetic is vectorised already."""

from torch import Tensor

import opreg_reference
from opreg_reference.append import Appended, lengths_and_table, rotated_rows, slots_of
from opreg_torch.claims import implement
from opreg_torch.kv_cache import kv_cache_write


@implement("locate_tokens", features=["strided"])
def locate_tokens(
    block_table: Tensor, kv_lens: Tensor, cu_seqlens_q: Tensor | None, num_tokens: int | None, block_size: int
) -> tuple[Tensor, Tensor]:
    return opreg_reference.locate_tokens(block_table, kv_lens, cu_seqlens_q, num_tokens, block_size)


@implement("kv_cache_append", features=["strided", "float8_cache"])
def kv_cache_append(
    key: Tensor,
    value: Tensor | None,
    key_cache: Tensor,
    value_cache: Tensor | None,
    cache_seqlens: Tensor,
    block_table: Tensor | None = None,
    *,
    query: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    rotary_seqlens: Tensor | None = None,
    is_neox: bool = True,
    queries_advance: bool = True,
) -> Appended:
    starts = cache_seqlens if rotary_seqlens is None else rotary_seqlens
    slots, rotated = slots_of(key, key_cache, cache_seqlens, block_table, cu_seqlens_k), None
    if rotary_cos is not None and rotary_sin is not None:
        key = rotated_rows(key, cu_seqlens_k, starts, True, rotary_cos, rotary_sin, is_neox)
        if query is not None:
            rotated = rotated_rows(query, cu_seqlens_q, starts, queries_advance, rotary_cos, rotary_sin, is_neox)
    if value is None or value_cache is None:
        value, value_cache = key, key_cache
    kv_cache_write(key.flatten(0, -3), value.flatten(0, -3), key_cache, value_cache, slots)
    return rotated, *lengths_and_table(key, cache_seqlens, block_table, cu_seqlens_k)
