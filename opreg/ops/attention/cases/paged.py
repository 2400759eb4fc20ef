"""Cases of `paged_attention`. Whatever no query may see is NaN, or a block that does not exist."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from opreg.core.dtypes import FLOATS
from opreg.core.inputs import Inputs
from opreg.core.spec import Arguments, Case
from opreg.ops.attention.batch import PagedBatch
from opreg.ops.attention.cases import dense, forests
from opreg.ops.attention.cases.caches import NO_BLOCK, random_caches
from opreg.ops.kv_cache.cases.write import E4M3, E5M2, head_scales, in_one_pool
from opreg.ops.makers import Maker, fused, misaligned, spread
from opreg.ops.workload import Workload
from opreg_reference.attention import result_dtype
from opreg_reference.formats import FORMATS

LARGEST_DECODE = 256  # tokens; a model's longer step is taken for one prompt


def call(
    inputs: Inputs,
    kv_lens: Sequence[int] = (37, 5, 64),
    q_lens: Sequence[int] | None = None,
    heads: tuple[int, int] = (4, 2),
    sizes: tuple[int, int] = (128, 128),
    *,
    block_size: int = 16,
    padding: int = 0,
    cache_dtype: torch.dtype | None = None,
    index: torch.dtype = torch.int32,
    hints: bool = False,
    sinks: bool = False,
    **options: Any,
) -> Arguments:
    queries = q_lens or [1] * len(kv_lens)
    window = options.get("window") or max(kv_lens, default=0)
    first_seen = [max(0, k - q - window + 1) if q else k for q, k in zip(queries, kv_lens, strict=True)]
    table, is_seen = _place(inputs, first_seen, kv_lens, block_size)
    bounds = None if q_lens is None else inputs.indices([0, *accumulate(q_lens)], index)
    longest = {"max_q_len": max(queries), "max_kv_len": max(kv_lens)} if hints else {}
    return {
        "query": inputs.normal(sum(queries) + padding, heads[0], sizes[0]),
        **random_caches(inputs, is_seen, heads[1], sizes, cache_dtype, options),
        "batch": PagedBatch(inputs.indices(table, index), inputs.indices(kv_lens, index), bounds, **longest),
        "sinks": inputs.normal(heads[0], std=2, dtype=torch.float32) if sinks else None,
        **options,
    }


def _place(inputs: Inputs, first_seen: Sequence[int], kv_lens: Sequence[int], block_size: int) -> tuple[Tensor, Tensor]:
    """A table of shuffled blocks, and for each row of the cache whether a query sees it."""
    first, length = (inputs.indices(ends)[:, None, None] for ends in (first_seen, kv_lens))
    width = max(kv_lens, default=0) // block_size + 1
    tokens = torch.arange(width * block_size, device=inputs.device).view(width, block_size)
    sees = (tokens >= first) & (tokens < length)
    is_used = sees.any(dim=-1)
    # Counted from the lists, so that this works on `meta` too.
    spans = zip(first_seen, kv_lens, strict=True)
    count = sum(-(-stop // block_size) - start // block_size for start, stop in spans if start < stop)
    blocks = inputs.distinct(count + 1, count + 1)  # the last is used by no sequence
    ranks = (is_used.flatten().cumsum(0).view(is_used.shape) - 1).where(is_used, count)
    is_seen = sees.new_zeros(count + 1, block_size).index_put_((blocks[ranks],), sees)
    return blocks[ranks].where(is_used, NO_BLOCK), is_seen


def _changing_lengths(inputs: Inputs) -> Arguments:
    """Lengths that depend on the seed, so that a replayed graph meets new ones."""
    arguments = call(inputs, [200] * 3, return_lse=True)
    arguments["batch"].kv_lens.copy_(inputs.integers(200, 3))
    return arguments


def _changing_mix(inputs: Inputs) -> Arguments:
    arguments = call(inputs, [90] * 3, [20] * 3)
    arguments["batch"].cu_seqlens_q[1:] = inputs.integers(61, 3).sort().values
    return arguments


def _forest(inputs: Inputs, *levels: tuple[int, int], queries: int = 1, **keywords: Any) -> Arguments:
    return forests.call(inputs, forests.fan(*levels, queries=queries), **keywords)


def _long_forest(inputs: Inputs, **keywords: Any) -> Arguments:
    return _forest(inputs, (1, 3000), (4, 2500), (12, 150), heads=(16, 8), **keywords)


def _latent(inputs: Inputs) -> Arguments:
    arguments = call(inputs, (37, 20), heads=(16, 1), sizes=(576, 1), scale=0.05)
    return arguments | {"value_cache": arguments["key_cache"][..., :512]}


def _views(inputs: Inputs) -> Arguments:
    arguments = call(inputs, return_lse=True)
    keys, values = inputs.tensor(torch.stack([arguments["key_cache"], arguments["value_cache"]], 1)).unbind(1)
    query, out = (
        fused(inputs, 3, 128, 4, 2, 2)[0],
        inputs.empty(3, 6, 128, dtype=result_dtype(inputs.dtype, None))[:, 1:5],
    )
    return arguments | {"query": query, "key_cache": keys, "value_cache": values, "out": out}


def _tensor_scales(inputs: Inputs) -> Arguments:
    return call(inputs, cache_dtype=E5M2, layout="HND") | head_scales(inputs, 2)


def _float8_query(make: Maker, out: torch.dtype | None = None, by_head: bool = False, **scales: float) -> Maker:
    """The call with its query and caches in e4m3. `by_head` gives it scales in tensors."""

    def narrowed(inputs: Inputs) -> Arguments:
        arguments: Arguments = make(inputs) | scales
        arguments |= {name: inputs.tensor(arguments[name], E4M3) for name in ("query", "key_cache", "value_cache")}
        if by_head:
            kv_heads = arguments["key_cache"].shape[2]
            arguments |= head_scales(inputs, kv_heads)
            arguments["q_scale"] = inputs.tensor([2.3 / (1 + head) for head in range(kv_heads)], torch.float32)
        return arguments | {"out": inputs.empty(*arguments["query"].shape, dtype=out) if out else None}

    return narrowed


def _masked(inputs: Inputs, tree: int = 0, ranges: bool = False, alibi: bool = False, **keywords: Any) -> Arguments:
    """`tree` is the width of a random tree mask."""
    arguments = call(inputs, return_lse=True, **keywords)
    tokens, heads, _ = arguments["query"].shape
    return arguments | {
        "tree_mask": inputs.tensor(inputs.integers(3, tokens, tree) > 0, torch.bool) if tree else None,
        "key_range": inputs.integers(50, tokens, 2).mul_(inputs.indices([1, 4])).sub_(9) if ranges else None,
        "alibi_slopes": dense.slopes(inputs, heads) if alibi else None,
    }


def binary_trees(inputs: Inputs, q_lens: Sequence[int]) -> Tensor:
    """A `tree_mask` in which each token has two children, so that its depth is far below its index."""
    sees = torch.eye(max(q_lens), dtype=torch.bool, device="cpu")
    for token in range(1, len(sees)):
        sees[token] |= sees[(token - 1) // 2]
    return inputs.tensor(torch.cat([sees[:queries] for queries in q_lens]), torch.bool)


def _trees(inputs: Inputs, **keywords: Any) -> Arguments:
    q_lens = (70, 7, 9, 1)
    return _masked(inputs, kv_lens=(400, 7, 12, 70), q_lens=q_lens, **keywords) | {
        "tree_mask": binary_trees(inputs, q_lens)
    }


def _freed_blocks(inputs: Inputs, first_seen: int = 96) -> Arguments:
    """As with Llama 4's chunks: the blocks before the last chunk have been given back."""
    arguments = call(inputs, (150, 120), return_lse=True)
    arguments["batch"].block_table[0, :6] = NO_BLOCK
    return arguments | {"key_range": inputs.indices([[first_seen, 192], [0, 192]], torch.int32)}


def _with_bad_values(inputs: Inputs, name: str, at: Any, values: Sequence[int], **keywords: Any) -> Arguments:
    arguments = call(inputs, return_lse=True, **keywords)
    indices = getattr(arguments["batch"], name)
    indices[at] = inputs.indices(values, indices.dtype)
    return arguments


def _past_32_bit_offsets(inputs: Inputs) -> Arguments:
    arguments = call(inputs, (37, 150), (1, 90), heads=(8, 8))
    cache = inputs.empty(2**17 + 64, 16, 8, 128)
    for name, start in (("key_cache", 0), ("value_cache", 32)):
        small, arguments[name] = arguments[name], cache[start:][: 2**17 + 32]
        arguments[name][2**17 :][: len(small)] = small
    return arguments | {"batch": replace(arguments["batch"], block_table=arguments["batch"].block_table + 2**17)}


_mixed = partial(call, kv_lens=(70, 33, 45, 19), q_lens=(1, 33, 20, 1))
_drafts = partial(_masked, kv_lens=(150, 7, 3, 70), q_lens=(7, 7, 5, 1))
_long = partial(call, kv_lens=(2500, 777, 1, 4000, 130), q_lens=(1100, 1, 1, 3, 130), return_lse=True)
_large = partial(Case, dtypes=dense.SIXTEEN_BITS, large=True)
_float8 = partial(Case, dtypes=[E4M3])
_packed = partial(Case, dtypes=[torch.float32, torch.bfloat16])
_bad = partial(Case, bad_indices=True)

PAGED_ATTENTION = (
    Case("decode", call),
    Case("changing lengths", _changing_lengths, replay=True),
    Case("changing mix", _changing_mix, replay=True),
    Case("prefill and decode", partial(_mixed, return_lse=True, hints=True)),
    Case("not causal", partial(_mixed, causal=False)),
    Case("HND", partial(_mixed, layout="HND", index=torch.int64)),
    Case("cap and scale", partial(_mixed, soft_cap=1.5, scale=0.2, return_lse=True)),
    Case("decode, cap and scale", partial(call, soft_cap=1.5, scale=0.2, hints=True)),
    Case("window", partial(_mixed, window=21, return_lse=True)),
    Case("decode, window", partial(call, kv_lens=(150, 3, 40), window=40)),
    Case("sinks", partial(_mixed, sinks=True, return_lse=True)),
    Case("decode, sinks", partial(call, kv_lens=(0, 150), sinks=True, return_lse=True)),
    Case("tree of drafts", partial(_drafts, tree=7, padding=9), replay=True),
    Case(
        "wide tree, not causal", partial(_masked, kv_lens=(200, 45), q_lens=(70, 1), tree=80, causal=False, padding=2)
    ),
    Case("tree, window", partial(_trees, window=200), replay=True),
    Case("tree, window below its depth", partial(_trees, window=3)),
    Case("tree, window and ranges", partial(_drafts, tree=7, ranges=True, window=4, padding=9)),
    Case("tree, ALiBi", partial(_trees, alibi=True)),
    Case("tree, ALiBi, not causal", partial(_drafts, tree=7, alibi=True, causal=False, padding=9)),
    Case("ranges", partial(_masked, kv_lens=(170, 33), q_lens=(40, 1), ranges=True, causal=False)),
    Case("range past freed blocks", _freed_blocks),
    Case("decode, ALiBi", partial(_masked, kv_lens=(300, 5), alibi=True)),
    Case("every mask", spread(partial(_drafts, tree=8, ranges=True, alibi=True, window=100, soft_cap=3.0, sinks=True))),
    Case("batch-invariant", partial(_mixed, batch_invariant=True)),
    Case("empty sequence", partial(call, kv_lens=(0, 5), return_lse=True)),
    Case("padded batch", partial(call, kv_lens=(9, 20, 3), q_lens=(2, 0, 3), padding=3, return_lse=True)),
    Case("more queries than keys", partial(call, kv_lens=(2, 0), q_lens=(5, 2), return_lse=True)),
    Case("shared prefixes", lambda inputs: _forest(inputs, (1, 144), (2, 135), (2, 3))),
    Case(
        "shared prefix, drafts", lambda inputs: _forest(inputs, (1, 200), (3, 9), queries=3, soft_cap=3.0, sinks=True)
    ),
    Case("group of 7", partial(_mixed, heads=(14, 2))),
    Case("decode, group of 40", partial(call, heads=(40, 1))),
    Case("block size 1", partial(call, block_size=1)),
    Case("block size 24", partial(_mixed, block_size=24)),
    Case("block size 256", partial(_mixed, block_size=256)),
    Case("head size 64", partial(_mixed, heads=(2, 2), sizes=(64, 64))),
    Case("head size 256", partial(_mixed, sizes=(256, 256), soft_cap=50.0)),
    Case("head size 512", partial(_mixed, sizes=(512, 512), return_lse=True), dtypes=[torch.bfloat16]),
    Case("head size 96", partial(call, sizes=(96, 96))),
    Case("latent attention", _latent),
    Case("e4m3", partial(call, cache_dtype=E4M3, k_scale=0.5, v_scale=2.0, return_lse=True)),
    Case("e4m3 prefill, cap", partial(_mixed, cache_dtype=E4M3, k_scale=0.7, soft_cap=2.0)),
    Case("e5m2, tensor scales", _tensor_scales, dtypes=FLOATS),
    _float8("query scale", _float8_query(partial(call, return_lse=True), q_scale=0.4, k_scale=1.5, v_scale=2.0)),
    _float8("query scale, cap and sinks", _float8_query(partial(_mixed, soft_cap=2.0, sinks=True), q_scale=3.0)),
    _float8("query scale for each head", _float8_query(partial(_mixed, heads=(6, 2)), by_head=True), replay=True),
    _float8("query scale, float16 out", _float8_query(partial(_mixed, return_lse=True), torch.float16, by_head=True)),
    _float8("query scale, gaps between elements", spread(_float8_query(call, torch.float16, by_head=True))),
    *(
        Case(f"{name} decode", partial(call, kv_format=name, return_lse=True), dtypes=FLOATS, replay=True)
        for name in FORMATS
    ),
    _packed("int8 prefill and decode", partial(_mixed, kv_format="int8", return_lse=True), dtypes=FLOATS),
    _packed(
        "k8v4, one pool", lambda inputs: in_one_pool(inputs, _mixed(inputs, kv_format="k8v4", batch_invariant=True))
    ),
    _packed("k8v4 tree, window", partial(_trees, window=200, kv_format="k8v4")),
    _packed("k8v4, every mask", partial(_drafts, tree=8, ranges=True, alibi=True, sinks=True, kv_format="k8v4")),
    _packed(
        "int4, cap and sinks", partial(_mixed, kv_format="int4", soft_cap=2.0, sinks=True, window=21, return_lse=True)
    ),
    _packed("int4 drafts, head size 64", partial(call, q_lens=(4, 2, 3), sizes=(64, 64), window=30, kv_format="int4")),
    _packed("int4, head size 96, block size 1", partial(call, sizes=(96, 96), block_size=1, kv_format="int4")),
    _packed("k8v4, head size 256, block size 24", partial(call, sizes=(256, 256), block_size=24, kv_format="k8v4")),
    _packed(
        "int4, narrower values, block size 5",
        partial(_mixed, sizes=(192, 128), block_size=5, kv_format="int4"),
        dtypes=[torch.float16],
    ),
    _packed("k8v4, shared prefixes", lambda inputs: _forest(inputs, (1, 144), (2, 135), (2, 3), kv_format="k8v4")),
    _packed("k8v4, misaligned", misaligned(partial(call, kv_format="k8v4"))),
    Case("views and out", _views),
    Case("misaligned", misaligned(call)),
    Case("gaps between channels", spread(_mixed)),
    Case("zero tokens", partial(call, kv_lens=())),
    _bad("bad blocks", partial(_with_bad_values, name="block_table", at=([0, 2], [1, 0]), values=[-1, NO_BLOCK])),
    _bad(
        "k8v4, bad blocks",
        partial(_with_bad_values, name="block_table", at=([0], [1]), values=[-1], kv_format="k8v4"),
        dtypes=[torch.bfloat16],
    ),
    _bad("bad lengths", partial(_with_bad_values, name="kv_lens", at=[0, 2], values=[-1, 81])),
    _bad(
        "bad block in a prefill",
        partial(_with_bad_values, name="block_table", at=([1], [0]), values=[99], q_lens=(1, 150), kv_lens=(5, 160)),
    ),
    _bad("range over a freed block", partial(_freed_blocks, first_seen=95)),
    _bad("tree too narrow", partial(_drafts, tree=5)),
    _bad("falling bounds", partial(_with_bad_values, name="cu_seqlens_q", at=[1], values=[9], q_lens=(2, 3, 4))),
    _bad("tree too narrow, window", partial(_drafts, tree=5, window=3)),
    _large("long decode", partial(call, kv_lens=(33001, 1, 700, 0, 4096), heads=(8, 2), soft_cap=50.0)),
    _large("long forest", _long_forest, replay=True),
    _large("long forest, drafts and window", partial(_long_forest, queries=4, window=5000, layout="HND", padding=3)),
    _large("long e4m3 forest", partial(_long_forest, cache_dtype=E4M3, v_scale=0.5, block_size=64)),
    _large("long tree", partial(_masked, kv_lens=(9000, 300), q_lens=(8, 30), tree=30, heads=(8, 2))),
    _large("long tree, window", partial(_masked, kv_lens=(9000, 300), q_lens=(8, 150), tree=150, window=4096)),
    _large("many sequences", partial(call, kv_lens=[7 * i % 300 for i in range(1100)], heads=(2, 1))),
    _large("long mix", partial(_long, heads=(14, 2))),
    _large("long mix, head size 256", partial(_long, sizes=(256, 256), soft_cap=50.0, block_size=64)),
    _large("long mix, window", partial(_long, sizes=(64, 64), window=500, sinks=True, layout="HND")),
    _large("long mix, head size 512", partial(_long, heads=(16, 2), sizes=(512, 512))),
    _large("long e4m3 mix", partial(_long, heads=(32, 8), cache_dtype=E4M3, k_scale=0.7, v_scale=0.5, hints=True)),
    _large("long mix, block size 1", partial(_long, heads=(32, 8), block_size=1, hints=True)),
    _large("long e4m3 decode", partial(call, kv_lens=(9000, 300), cache_dtype=E4M3, v_scale=0.5)),
    *(_large(f"long {name} decode", partial(call, kv_lens=(33001, 300), kv_format=name)) for name in FORMATS),
    _large("long k8v4 mix", partial(_long, heads=(32, 8), kv_format="k8v4", hints=True)),
    _large("long int4 forest", partial(_long_forest, kv_format="int4")),
    _float8("long decode, query scale", _float8_query(partial(call, kv_lens=(9000, 300)), by_head=True), large=True),
    _float8("long mix, query scale", _float8_query(_long, torch.float16, q_scale=0.5), large=True),
    Case("past 32-bit offsets", _past_32_bit_offsets, dtypes=[torch.float16], large=True),
)


def workload(inputs: Inputs, model: Workload) -> Arguments:
    is_decode, latent = model.tokens <= LARGEST_DECODE, model.latent_size
    q_lens = [model.queries] * model.tokens if is_decode else [model.tokens]
    if not is_decode and model.shared_context:  # a prompt among decodes
        q_lens += [1] * 15
    arguments = call(
        inputs,
        [max(queries, model.context) for queries in q_lens],
        None if max(q_lens) == 1 else q_lens,
        (model.query_heads, 1 if latent else model.kv_heads),
        (latent + model.rotary_dim, 1) if latent else model.sizes,
        block_size=model.block_size,
        cache_dtype=model.cache_dtype,
        kv_format=model.kv_format,
        layout=model.layout,
        hints=len(q_lens) > 1 and max(q_lens) > 1,  # without them, any sequence might have most of the queries
    )
    if model.shared_context:
        batch, width = arguments["batch"], model.shared_context // model.block_size
        prefix = batch.block_table[:1, :1].expand(len(q_lens), width)
        table, kv_lens = torch.cat([prefix, batch.block_table], dim=1), batch.kv_lens + width * model.block_size
        arguments["batch"] = replace(batch, block_table=table, kv_lens=kv_lens, max_kv_len=None)
    if latent:
        head_size = model.expanded_sizes[0] if model.expanded_sizes else model.head_size
        arguments |= {"value_cache": arguments["key_cache"][..., :latent], "scale": head_size**-0.5}
    return arguments | dense.model_options(inputs, model)
