"""Cases of `attention`. Options vary at one head size, since backends compile a kernel for each size."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from opreg.core.inputs import Inputs
from opreg.core.spec import Arguments, Case
from opreg.ops.makers import fused, misaligned, spread
from opreg.ops.workload import Workload

SIXTEEN_BITS = (torch.float16, torch.bfloat16)


def call(
    inputs: Inputs,
    queries: int | None = 5,
    keys: int = 37,
    heads: tuple[int, int] = (4, 2),
    sizes: tuple[int, int] = (128, 128),
    *,
    batch: Sequence[int] = (),
    std: float = 1.0,
    sinks: bool = False,
    **options: Any,
) -> Arguments:
    """`queries=None` is one decode step."""
    return {
        "query": inputs.normal(*batch, *(() if queries is None else (queries,)), heads[0], sizes[0], std=std),
        "key": inputs.normal(*batch, keys, heads[1], sizes[0]),
        "value": inputs.normal(*batch, keys, heads[1], sizes[1]),
        "sinks": inputs.normal(heads[0], std=2, dtype=torch.float32) if sinks else None,
        **options,
    }


def packed(
    inputs: Inputs, q_lens: Sequence[int], kv_lens: Sequence[int], padding: int = 0, **keywords: Any
) -> Arguments:
    index = keywords.pop("index", torch.int32)
    arguments = call(inputs, sum(q_lens) + padding, sum(kv_lens) + padding, return_lse=True, **keywords)
    for name in ("key", "value"):
        arguments[name][sum(kv_lens) :] = torch.nan
    bounds = (inputs.indices([0, *accumulate(lengths)], index) for lengths in (q_lens, kv_lens))
    return arguments | dict(zip(("cu_seqlens_q", "cu_seqlens_k"), bounds, strict=True))


def known_scores(
    inputs: Inputs, queries: int, scores: Sequence[float], values: Sequence[float], **options: Any
) -> Arguments:
    """Every query gives key `j` the score `scores[j]`, and all channels of its value are `values[j]`."""
    arguments = call(inputs, queries, len(scores), scale=1.0, **options)
    arguments["query"].zero_()[..., 0] = 1
    arguments["key"].zero_()[..., 0] = inputs.tensor(scores)[:, None]
    arguments["value"][:] = inputs.tensor(values)[:, None, None]
    return arguments


def _many_light_keys(inputs: Inputs) -> Arguments:
    """Each weighs 1e-6 of the first key, and together they weigh 3% of it."""
    scores, values = [7.0] + [-10.875] * 40000, [1.0] + [0.0] * 40000
    return known_scores(inputs, 3000, scores, values, soft_cap=10.0, return_lse=True)


def _views(inputs: Inputs) -> Arguments:
    query, key, value = fused(inputs, 9, 128, 4, 2, 2)
    out = inputs.empty(9, 6, 128)[:, 1:5]
    return {"query": query, "key": key, "value": value, "out": out, "causal": True, "return_lse": True}


def _heads_before_tokens(inputs: Inputs) -> Arguments:
    shapes = {"query": (4, 5), "key": (2, 19), "value": (2, 19)}
    return {name: inputs.normal(2, *shape, 128).transpose(1, 2) for name, shape in shapes.items()}


def _sinks_in_the_dtype(inputs: Inputs) -> Arguments:
    return call(inputs, 5, 3, causal=True, return_lse=True) | {"sinks": inputs.normal(4, std=2)}


def _nan_before_the_window(inputs: Inputs) -> Arguments:
    arguments = call(inputs, 3, 150, causal=True, window=20)
    arguments["key"][:128] = arguments["value"][:128] = torch.nan
    return arguments


def slopes(inputs: Inputs, heads: int) -> Tensor:
    return inputs.tensor([2 ** (-8 * (head + 1) / heads) for head in range(heads)], torch.float32)


def _biased(inputs: Inputs, **keywords: Any) -> Arguments:
    return call(inputs, return_lse=True, **keywords) | {"alibi_slopes": slopes(inputs, 4)}


def ranged(inputs: Inputs, rule: Callable[[int], tuple[int, int]], tokens: int = 300, **keywords: Any) -> Arguments:
    """`rule` gives the range of the query at a position."""
    arguments = call(inputs, tokens, tokens, (2, 1), return_lse=True, **keywords)
    return arguments | {"key_range": inputs.indices([rule(at) for at in range(tokens)], torch.int32)}


def _random_ranges(inputs: Inputs, make: Callable[[Inputs], Arguments]) -> Arguments:
    """Some are empty or reversed, and some reach past either end."""
    arguments = make(inputs)
    return arguments | {"key_range": inputs.integers(100, *arguments["query"].shape[:-2], 2).sub_(20)}


def _nan_between_ranges(inputs: Inputs) -> Arguments:
    arguments = call(inputs, 3, 300, return_lse=True)
    for hidden in (slice(5), slice(20, 190), slice(260, None)):
        arguments["key"][hidden] = arguments["value"][hidden] = torch.nan
    return arguments | {"key_range": inputs.indices([[5, 20], [190, 260], [2**40, -(2**40)]])}


def _late_start(inputs: Inputs, q_lens: Sequence[int], kv_lens: Sequence[int], **options: Any) -> Arguments:
    """The first lengths are those of the rows before the bounds, which belong to no sequence."""
    arguments = packed(inputs, q_lens, kv_lens, padding=2, causal=True, **options)
    arguments["key"][: kv_lens[0]] = arguments["value"][: kv_lens[0]] = torch.nan
    return arguments | {name: arguments[name][1:] for name in ("cu_seqlens_q", "cu_seqlens_k")}


def _bad_bounds(inputs: Inputs, name: str, bounds: Sequence[int]) -> Arguments:
    return packed(inputs, [2, 3], [4, 6]) | {name: inputs.indices(bounds, torch.int32)}


_causal = partial(call, causal=True)
_large = partial(Case, dtypes=SIXTEEN_BITS, large=True)

ATTENTION = (
    Case("plain", call),
    Case("decode", partial(call, queries=None, keys=300, return_lse=True), replay=True),
    Case("decode, cap and scale", partial(call, queries=None, keys=81, soft_cap=1.5, scale=0.2)),
    Case("causal", partial(_causal, queries=70, keys=70, heads=(2, 1))),
    Case("prompts", partial(_causal, queries=130, keys=130, batch=[2], return_lse=True), replay=True),
    Case("whole tiles", misaligned(partial(call, queries=128, keys=256, scale=0.2, return_lse=True))),
    Case("causal alignment", partial(_causal, queries=2, keys=5, return_lse=True)),
    Case("more queries than keys", partial(_causal, queries=5, keys=2, return_lse=True)),
    Case("scale", partial(call, scale=0.02)),
    Case("negative scale", partial(_causal, scale=-0.1)),
    Case("cap", partial(_causal, soft_cap=2.0, std=2.0, return_lse=True)),
    Case("cap of zero", partial(call, soft_cap=0.0)),
    Case(
        "cap before the mask",
        partial(known_scores, queries=2, scores=[0, 0], values=[0, 1], soft_cap=1.0, causal=True),
    ),
    Case("cap not dropped", partial(known_scores, queries=1, scores=[10, 0], values=[1, 0], soft_cap=1.0)),
    Case(
        "huge capped scores",
        partial(known_scores, queries=2, scores=[1e4, -1e4, 3e4], values=[1, 2, 4], soft_cap=50.0),
    ),
    Case("tiny cap", partial(_causal, queries=3, soft_cap=1e-37, return_lse=True)),
    Case("large cap", partial(known_scores, queries=40, scores=[90, 91, 89], values=[1, 2, 4], soft_cap=1000.0)),
    Case("huge scores", partial(known_scores, queries=2, scores=[-1024, -1025, -4096], values=[1, 2, 4])),
    Case("window of two", partial(known_scores, queries=4, scores=[0] * 4, values=range(4), causal=True, window=2)),
    Case("window", partial(_causal, queries=40, keys=200, heads=(2, 1), window=33, return_lse=True)),
    Case("window wider than any sequence", partial(_causal, window=2**40)),
    Case("NaN before the window", _nan_before_the_window),
    Case("sinks", partial(_causal, sinks=True, soft_cap=2.0, return_lse=True)),
    Case("sinks, rows without keys", _sinks_in_the_dtype),
    Case("two-sided window", partial(ranged, rule=lambda at: (at - 100, at + 101))),
    Case("chunks", partial(ranged, rule=lambda at: (at // 96 * 96, 2**31 - 1), causal=True, window=80)),
    Case("prefix model", partial(ranged, rule=lambda at: (0, max(at + 1, 140)), sinks=True)),
    Case("random ranges", partial(_random_ranges, make=partial(call, batch=[3], keys=70)), replay=True),
    Case(
        "random ranges, packed", spread(partial(_random_ranges, make=partial(packed, q_lens=[9, 1], kv_lens=[40, 70])))
    ),
    Case("range of a decode", lambda inputs: call(inputs, None, 300) | {"key_range": inputs.indices([130, 290])}),
    Case("NaN between ranges", _nan_between_ranges),
    Case("ALiBi", partial(_biased, queries=70, keys=300, causal=True)),
    Case("ALiBi on both sides, after the cap", partial(_biased, soft_cap=2.0, std=2.0)),
    Case("batch-invariant", partial(packed, q_lens=[1, 40], kv_lens=[300, 40], causal=True, batch_invariant=True)),
    Case("no keys", partial(call, keys=0, return_lse=True)),
    Case("zero tokens", partial(call, queries=0, return_lse=True)),
    Case("batch of sequences", partial(_causal, batch=[3], return_lse=True)),
    Case("heads before tokens", _heads_before_tokens),
    Case("packed", partial(packed, q_lens=[3, 1, 40], kv_lens=[9, 70, 40], causal=True), replay=True),
    Case("packed and padded", partial(packed, q_lens=[2, 0, 3], kv_lens=[0, 4, 5], padding=3, index=torch.int64)),
    Case("packed from later rows on", partial(_late_start, q_lens=[131, 3, 40], kv_lens=[133, 70, 40]), replay=True),
    Case("packed decodes from later rows on", partial(_late_start, q_lens=[5, 1, 1], kv_lens=[3, 70, 9], max_q_len=1)),
    Case("packed with hints", partial(packed, q_lens=[1, 1], kv_lens=[70, 9], max_q_len=1, max_kv_len=70)),
    Case("group of 7", partial(_causal, heads=(28, 4))),
    Case("head size 64", partial(_causal, heads=(2, 2), sizes=(64, 64))),
    Case("head size 256", partial(call, sizes=(256, 256), soft_cap=30.0)),
    Case("head size 512", partial(call, sizes=(512, 512), causal=True), dtypes=[torch.bfloat16]),
    Case("head size 20", partial(_causal, sizes=(20, 20))),
    Case("narrower values", partial(_causal, sizes=(192, 128))),
    Case("views and out", _views),
    Case("misaligned", misaligned(_causal)),
    Case("gaps between channels", spread(partial(packed, q_lens=[3, 2], kv_lens=[9, 5], sinks=True))),
    Case("falling bounds", partial(_bad_bounds, name="cu_seqlens_q", bounds=[0, 4, 3]), bad_indices=True),
    Case("bounds past the keys", partial(_bad_bounds, name="cu_seqlens_k", bounds=[0, 4, 10**6]), bad_indices=True),
    _large("long decode", partial(call, queries=None, keys=33001, heads=(8, 4), soft_cap=30.0)),
    _large("few queries, many keys", partial(call, queries=81, keys=9001, sizes=(256, 256), soft_cap=30.0, std=8.0)),
    _large("long prefill", partial(_causal, queries=1500, keys=2111, heads=(14, 2), return_lse=True)),
    _large("long window", partial(_causal, queries=1111, keys=1111, sizes=(64, 64), window=300, sinks=True)),
    _large("cap, many light keys", _many_light_keys),
    _large("long chunks", partial(ranged, rule=lambda at: (at // 1024 * 1024, at + 1), tokens=3000)),
    _large("70000 queries", partial(call, queries=70000, keys=3, heads=(1, 1))),
)


def model_options(inputs: Inputs, model: Workload) -> Arguments:
    sinks = inputs.normal(model.query_heads, dtype=torch.float32) if model.sinks else None
    return {"causal": True, "soft_cap": model.soft_cap, "window": model.window, "sinks": sinks}


def workload(inputs: Inputs, model: Workload) -> Arguments:
    heads, sizes = (model.query_heads, model.kv_heads), model.expanded_sizes or model.sizes
    batch, queries = ([model.tokens], model.queries) if model.queries > 1 else ([], model.tokens)
    keys = max(queries, model.context)
    return call(inputs, queries, keys, heads, sizes, batch=batch) | model_options(inputs, model)
