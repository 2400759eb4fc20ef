"""`locate_tokens` and `kv_cache_append` as calls of their kernels. `mark` is the address of `kit.skip_mark`."""

from typing import Protocol

from torch import Tensor

from opreg import Call
from opreg_reference.append import Appended, empty_results
from opreg_reference.locate import empty_places


class LocateKernel(Protocol):
    def __call__(
        self,
        block_table: Tensor,
        kv_lens: Tensor,
        cu_seqlens_q: Tensor | None,
        block_size: int,
        positions: Tensor,
        slots: Tensor,
        mark: int,
        /,
    ) -> None: ...


class AppendKernel(Protocol):
    def __call__(
        self,
        key: Tensor,
        value: Tensor | None,
        key_cache: Tensor,
        value_cache: Tensor | None,
        cache_seqlens: Tensor,
        block_table: Tensor | None,
        query: Tensor | None,  # only if it is to be rotated
        cu_seqlens_q: Tensor | None,
        cu_seqlens_k: Tensor | None,
        rotary_cos: Tensor | None,
        rotary_sin: Tensor | None,
        rotary_seqlens: Tensor | None,
        is_neox: bool,
        queries_advance: bool,
        rotated: Tensor | None,
        kv_lens: Tensor,
        own_blocks: Tensor | None,
        mark: int,
        threads: int = 1,  # of the CPU
        /,
    ) -> None: ...


def append_defines(call: Call) -> dict[str, object]:
    return {"dtype": call.dtype, "cache_dtype": call.key_cache.dtype}


def locate_tokens(
    plan: tuple[LocateKernel, int],
    block_table: Tensor,
    kv_lens: Tensor,
    cu_seqlens_q: Tensor | None,
    num_tokens: int | None,
    block_size: int,
) -> tuple[Tensor, Tensor]:
    kernel, mark = plan
    positions, slots = empty_places(kv_lens, num_tokens)
    kernel(block_table, kv_lens, cu_seqlens_q, block_size, positions, slots, mark)
    return positions, slots


def kv_cache_append(
    plan: tuple[AppendKernel, int],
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
    kernel, mark = plan
    results = empty_results(cache_seqlens, block_table, query, rotary_cos)
    kernel(
        key,
        value,
        key_cache,
        value_cache,
        cache_seqlens,
        block_table,
        None if rotary_cos is None else query,
        cu_seqlens_q,
        cu_seqlens_k,
        rotary_cos,
        rotary_sin,
        rotary_seqlens,
        is_neox,
        queries_advance,
        *results,
        mark,
    )
    return results
