"""`locate_tokens` and `kv_cache_append`."""

from functools import partial

from torch import Tensor

from opreg import Call
from opreg.kit import skip_mark
from opreg_reference.append import Appended, empty_results
from opreg_reference.locate import empty_places
from opreg_triton import claims, launch, target
from opreg_triton.tiling import ceil_div
from opreg_triton.traits import AppendTraits, LocateTraits
from opreg_triton.views import Heads, Matrix, cache_heads, indices, token_heads

LOCATED_AT_ONCE = 128  # a token for each thread of four warps

implement = partial(claims.implement, features=["strided", "float8_cache"], same_bits=True, marks_skips=True)


def _prepare_locate(call: Call) -> tuple[launch.Kernel, Tensor]:
    gpu = target.of(call.device)
    kernel = launch.kernel(gpu, "locate_tokens", LocateTraits(gpu.sm, LOCATED_AT_ONCE), enable_fp_fusion=False)
    return kernel, skip_mark("locate_tokens", call.device)


@implement("locate_tokens", prepare=_prepare_locate)
def locate_tokens(
    plan: tuple[launch.Kernel, Tensor],
    block_table: Tensor,
    kv_lens: Tensor,
    cu_seqlens_q: Tensor | None,
    num_tokens: int | None,
    block_size: int,
) -> tuple[Tensor, Tensor]:
    kernel, mark = plan
    positions, slots = empty_places(kv_lens, num_tokens)
    (sequences, width), (table_stride, column_stride) = block_table.shape, block_table.stride()
    kernel.launch(
        ceil_div(max(slots.shape[0], sequences), LOCATED_AT_ONCE),
        (block_table, column_stride, *indices(kv_lens), *indices(cu_seqlens_q), positions, slots, mark),
        (table_stride, width, sequences, slots.shape[0], block_size),
    )
    return positions, slots


def _prepare_append(call: Call) -> tuple[launch.Kernel, int, Tensor]:
    gpu = target.of(call.device)
    traits = AppendTraits(
        gpu.sm,
        heads=int((call.query if call.query and call.rotary_cos else call.key).shape[-2]),
        key_heads=int(call.key.shape[-2]),
        key_size=int(call.key.shape[-1]),
        value_size=int(call.value.shape[-1]) if call.value else 0,
        pairs=int(call.rotary_cos.shape[1]) if call.rotary_cos else 0,
        is_neox=call.is_neox,
        query_step=int(call.queries_advance),
    )
    kernel = launch.kernel(gpu, "append", traits, num_warps=1, enable_fp_fusion=False)
    return kernel, traits.heads, skip_mark("kv_cache_append", call.device)


@implement("kv_cache_append", prepare=_prepare_append)
def kv_cache_append(
    plan: tuple[launch.Kernel, int, Tensor],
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
    kernel, heads, mark = plan
    rotated, kv_lens, own_blocks = empty_results(cache_seqlens, block_table, query, rotary_cos)
    query, sequences = None if rotated is None else query, kv_lens.shape[0]
    table_stride, column_stride, width = (
        (0, 0, 1) if block_table is None else (*block_table.stride(), block_table.shape[1])
    )
    arguments = (
        *(_heads(query), rotated, _heads(key), cache_heads(key_cache, "NHD")),
        *(_heads(value), () if value_cache is None else cache_heads(value_cache, "NHD")),
        tuple(Matrix(table, *table.stride()) for table in (rotary_cos, rotary_sin) if table is not None),
        *(*indices(cache_seqlens), *indices(cache_seqlens if rotary_seqlens is None else rotary_seqlens)),
        *(*indices(cu_seqlens_q), *indices(cu_seqlens_k)),
        *(block_table, column_stride, kv_lens, own_blocks, mark),
    )
    queries, keys, angle_rows = _count_rows(query), _count_rows(key), 0 if rotary_cos is None else rotary_cos.shape[0]
    counts = (table_stride, width, *key_cache.shape[:2], angle_rows, sequences, *queries, *keys)
    kernel.launch(max(max(queries[0], keys[0]) * heads, sequences), arguments, counts)
    return rotated, kv_lens, own_blocks


def _heads(rows: Tensor | None) -> Heads | tuple[()]:
    return () if rows is None else token_heads(rows, rows.ndim - 2, rows.shape[-1])


def _count_rows(rows: Tensor | None) -> tuple[int, int]:
    """All rows and, unless they are packed, those of each sequence."""
    return (0, 0) if rows is None else (rows.shape[:-2].numel(), rows.shape[-3])
