"""Cases of `locate_tokens`, whose dtype is the table's, and of `kv_cache_append`."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from opreg.core.dtypes import INDICES
from opreg.core.inputs import Inputs
from opreg.core.spec import Arguments, Case
from opreg.ops.kv_cache.cases.write import model_destination
from opreg.ops.makers import Maker, misaligned, projected, spread
from opreg.ops.workload import Workload


def _bounds(inputs: Inputs, counts: Sequence[int]) -> Tensor:
    return inputs.indices([0, *accumulate(counts)], torch.int32)


def _with(make: Maker, **indices: Sequence[object]) -> Maker:
    return lambda inputs: make(inputs) | {name: inputs.indices(values) for name, values in indices.items()}


def locate_call(
    inputs: Inputs,
    kv_lens: Sequence[int] = (9, 4, 12),
    q_lens: Sequence[int] | None = (1, 4, 6),
    *,
    padding: int = 0,
    width: int = 3,
    block_size: int = 4,
) -> Arguments:
    """Asked for a model's dtype, it makes int32."""
    entries, index = len(kv_lens) * width, inputs.dtype if inputs.dtype in INDICES else torch.int32
    return {
        "block_table": inputs.distinct(2 * entries, entries, index).view(len(kv_lens), width),
        "kv_lens": inputs.indices(kv_lens, index),
        "cu_seqlens_q": None if q_lens is None else _bounds(inputs, q_lens),
        "num_tokens": padding + (len(kv_lens) if q_lens is None else sum(q_lens)),
        "block_size": block_size,
    }


LOCATE_TOKENS = (
    Case("plain", locate_call),
    Case("decodes and padding", partial(locate_call, kv_lens=[5, 0, 12], q_lens=None, padding=2), replay=True),
    Case("empty sequences", partial(locate_call, kv_lens=[3, 0, 7, 7, 2], q_lens=[0, 2, 0, 7, 0], padding=3)),
    Case("blocks of one key", partial(locate_call, width=12, block_size=1)),
    Case("300 sequences", partial(locate_call, kv_lens=[7, 12, 3] * 100, q_lens=[2, 0, 3] * 100)),
    Case("no sequences", partial(locate_call, kv_lens=[], q_lens=[], padding=2)),
    Case("no blocks", partial(locate_call, kv_lens=[0], q_lens=None, width=0)),
    Case("no count", lambda inputs: locate_call(inputs, q_lens=None) | {"num_tokens": None}),
    Case("no tokens", partial(locate_call, q_lens=[0, 0, 0])),
    Case("gaps between elements", spread(locate_call)),
    Case("bad lengths", _with(locate_call, kv_lens=[2**40, 2, 14]), bad_indices=True),
    Case("bad bounds", _with(locate_call, cu_seqlens_q=[2, -7, 5, 2**33]), bad_indices=True),
)


def append_call(
    inputs: Inputs,
    lengths: Sequence[int] = (5, 0, 8),
    new: int | Sequence[int] = 1,
    queries: int | Sequence[int] = 1,
    *,
    sizes: tuple[int, int] = (64, 64),
    pairs: int = 0,
    is_paged: bool = True,
    cache_dtype: torch.dtype | None = None,
    angle_dtype: torch.dtype | None = None,
    **options: object,
) -> Arguments:
    """A list of counts makes packed rows, with one of padding. Each sequence has room for 12 keys."""
    count = len(lengths)
    blocks = (3 * count + 1, 4) if is_paged else (count + 1, 12)
    key_rows, query_rows = ((count, each) if isinstance(each, int) else (sum(each) + 1,) for each in (new, queries))
    angles = inputs.normal(2, 20, pairs, dtype=angle_dtype)
    return {
        "key": inputs.normal(*key_rows, 2, sizes[0], std=200 if cache_dtype else 1),
        "value": inputs.normal(*key_rows, 2, sizes[1]),
        "key_cache": inputs.empty(*blocks, 2, sizes[0], dtype=cache_dtype),
        "value_cache": inputs.empty(*blocks, 2, sizes[1], dtype=cache_dtype),
        "cache_seqlens": inputs.indices(lengths, torch.int32),
        "block_table": inputs.distinct(blocks[0], 3 * count, torch.int32).view(count, 3) if is_paged else None,
        "query": inputs.normal(*query_rows, 4, sizes[0]),
        "cu_seqlens_q": None if isinstance(queries, int) else _bounds(inputs, queries),
        "cu_seqlens_k": None if isinstance(new, int) else _bounds(inputs, new),
        "rotary_cos": angles[0] if pairs else None,
        "rotary_sin": angles[1] if pairs else None,
        **options,
    }


_rotating = partial(append_call, new=3, queries=3, pairs=32)
_packed = partial(_rotating, new=[2, 0, 4], queries=[0, 5, 3])

KV_CACHE_APPEND = (
    Case("plain", append_call),
    Case("no table", partial(append_call, new=4, is_paged=False)),
    Case("rotation", _rotating, replay=True),
    Case("partial GPT-J, odd sizes", partial(_rotating, sizes=(45, 131), pairs=7, is_neox=False)),
    Case("float32 angles", partial(_rotating, pairs=12, angle_dtype=torch.float32)),
    Case("queries that do not advance", partial(_rotating, queries=5, queries_advance=False)),
    Case("positions of their own", _with(_rotating, rotary_seqlens=[0, 17, 3])),
    Case("packed", _packed),
    Case("packed keys, batched queries", partial(_packed, queries=2, is_paged=False)),
    Case("only keys", partial(_rotating, value=None, value_cache=None, query=None)),
    Case("e4m3", partial(_rotating, cache_dtype=torch.float8_e4m3fn)),
    Case("e5m2", partial(append_call, cache_dtype=torch.float8_e5m2)),
    Case("more sequences than tokens", partial(append_call, lengths=[3] * 300, new=[0] * 299 + [1], sizes=(8, 8))),
    Case("no new tokens", partial(_rotating, new=0)),
    Case("no sequences", partial(_rotating, lengths=[])),
    Case("misaligned", misaligned(_packed)),
    Case("gaps between elements", spread(_packed)),
    Case("bad lengths", _with(_rotating, cache_seqlens=[10, -2, 2**32]), bad_indices=True),
    Case("bad blocks", _with(_rotating, block_table=[[0, -1, 0], [10, 0, 0], [0, 0, 2**62]]), bad_indices=True),
    Case("bad positions", _with(_rotating, rotary_seqlens=[18, -1, 2**32]), bad_indices=True),
    Case("bad bounds", _with(_packed, cu_seqlens_k=[1, 3, 2, 99], cu_seqlens_q=[0, -4, 2**33, 3]), bad_indices=True),
)


def locate_workload(inputs: Inputs, model: Workload) -> Arguments:
    return locate_call(inputs, [1] * model.tokens, [1] * model.tokens, width=1, block_size=model.block_size)


def append_workload(inputs: Inputs, model: Workload) -> Arguments | None:
    """One sequence's tokens, for a cache that FlashAttention could read."""
    if model.kv_format or model.layout != "NHD":
        return None
    query, key, value = (rows[None] for rows in projected(inputs, model))
    caches = model_destination(inputs, model)
    blocks = len(caches["key_cache"])
    return {
        "key": key,
        "value": value,
        "key_cache": caches["key_cache"],
        "value_cache": caches["value_cache"],
        "cache_seqlens": inputs.indices([0], torch.int32),
        "block_table": inputs.distinct(blocks, blocks, torch.int32)[None],
        "query": query,
    }
