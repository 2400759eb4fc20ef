"""Cases of `kv_cache_read` and `copy_blocks`. Their dtype is the cache's."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from opreg.core.dtypes import FLOAT8, FLOATS
from opreg.core.inputs import Inputs
from opreg.core.spec import Arguments, Case
from opreg.ops.kv_cache.cases import write
from opreg.ops.kv_cache.shapes import CacheShape
from opreg.ops.makers import misaligned, spread
from opreg.ops.workload import Workload
from opreg_reference.formats import FORMATS, codings


def _filled(inputs: Inputs, arguments: Arguments) -> Arguments:
    for name, coding in zip(("key_cache", "value_cache"), codings(arguments.get("kv_format")), strict=True):
        cache = arguments[name]
        if coding:
            rows = inputs.normal(*CacheShape.of(cache, "NHD", coding), dtype=torch.float32)
            arguments[name] = write.packed(inputs, rows, coding)
        else:
            arguments[name] = inputs.normal(*cache.shape, dtype=cache.dtype)
    return arguments


def read_call(
    inputs: Inputs, tokens: int = 8, heads: int = 4, sizes: tuple[int, int] = (128, 128), **keywords: Any
) -> Arguments:
    """In uint8 the format is "k8v4", unless another is given."""
    keywords = {"kv_format": "k8v4"} | keywords if inputs.dtype == torch.uint8 else keywords
    return _filled(inputs, write.destination(inputs, tokens, heads, sizes, **keywords))


def _extremes(inputs: Inputs, dtype: torch.dtype) -> Arguments:
    rows = write.extreme_rows(Inputs(inputs.device, dtype), 128)[None]
    key_cache, value_cache = (write.packed(inputs, rows, coding) for coding in FORMATS["k8v4"])
    return read_call(inputs, slots=range(12), dtype=dtype) | {"key_cache": key_cache, "value_cache": value_cache}


def _latent_cache(inputs: Inputs) -> Arguments:
    cache = inputs.normal(5, 16, 1, 576)
    return read_call(inputs) | {"key_cache": cache[..., :512], "value_cache": cache[..., 512:]}


def _every_code(inputs: Inputs) -> Arguments:
    codes = inputs.tensor(torch.arange(256), torch.uint8).view(inputs.dtype).view(1, 2, 1, 128)
    caches = {"key_cache": codes, "value_cache": codes}
    return read_call(inputs, slots=[1, 0], k_scale=0.3, v_scale=700.0, dtype=torch.float16) | caches


def _read_past_32_bit_offsets(inputs: Inputs) -> Arguments:
    cache = inputs.empty(2**17 + 1, 16, 8, 128)
    cache[-1] = inputs.normal(16, 8, 128)
    return read_call(inputs, slots=[len(cache) * 16 - 1], index=torch.int32) | {
        "key_cache": cache,
        "value_cache": cache,
    }


_floats = partial(Case, dtypes=[*FLOATS, *FLOAT8])
_packed = partial(Case, dtypes=[torch.uint8])

KV_CACHE_READ = (
    Case("plain", read_call),
    Case("padding and repeats", partial(read_call, slots=[79, -1, 79, -(2**40), 0])),
    Case("HND, H equal to the block size", partial(read_call, heads=16, sizes=(64, 64), layout="HND")),
    _floats("odd sizes", partial(read_call, heads=3, sizes=(46, 7), block_size=7, index=torch.int32)),
    _floats("a latent cache", _latent_cache),
    Case("to float32", partial(read_call, dtype=torch.float32)),
    Case("scales", lambda inputs: read_call(inputs) | write.head_scales(inputs, 4), dtypes=FLOAT8, replay=True),
    Case("every code", _every_code, dtypes=FLOAT8),
    _packed("int8", partial(read_call, sizes=(32, 512), kv_format="int8", dtype=torch.float16), replay=True),
    _packed("int4", partial(read_call, heads=3, sizes=(96, 256), block_size=7, kv_format="int4")),
    _packed("float16's extremes", partial(_extremes, dtype=torch.float16)),
    _packed("float32's extremes", partial(_extremes, dtype=torch.float32)),
    Case("misaligned", misaligned(read_call)),
    Case("gaps between elements", spread(read_call)),
    Case("zero tokens", partial(read_call, tokens=0)),
    Case("bad slots", partial(read_call, slots=[5, 80, 2**32 + 1, -1]), bad_indices=True),
    Case("70000 tokens", partial(read_call, tokens=70000, heads=1, blocks=4400), large=True),
    Case("past 32-bit offsets", _read_past_32_bit_offsets, dtypes=[torch.float16], large=True),
)


def copy_call(
    inputs: Inputs,
    shape: Sequence[int] = (9, 16, 2, 64),
    pairs: Sequence[Sequence[int]] | None = None,
    *,
    count: int = 3,
    dim: int = 0,
    within: bool = False,
    index: torch.dtype = torch.int64,
) -> Arguments:
    source = inputs.normal(*shape)
    drawn = inputs.distinct(shape[dim], 2 * count, index).view(count, 2)
    given = drawn if pairs is None else inputs.indices(pairs, index)
    return {"source": source, "target": source if within else inputs.empty(*shape), "pairs": given, "dim": dim}


def _to_a_smaller_cache(inputs: Inputs) -> Arguments:
    return copy_call(inputs, pairs=[[8, 0], [1, 1], [8, 2]]) | {"target": inputs.empty(3, 16, 2, 64)}


def _between_layouts(inputs: Inputs) -> Arguments:
    return copy_call(inputs, (3, 9, 16, 2, 64), dim=1) | {
        "target": inputs.empty(9, 3, 2, 16, 64).permute(1, 0, 3, 2, 4)
    }


def _between_halves(inputs: Inputs) -> Arguments:
    source, target = inputs.normal(9, 2, 16, 64).unbind(1)
    return copy_call(inputs, pairs=[[0, 1], [1, 2]]) | {"source": source, "target": target}


def _with_five_strides(inputs: Inputs) -> Arguments:
    return copy_call(inputs, (9, 2, 2, 2, 2, 2)) | {"source": inputs.normal(9, 3, 3, 3, 3, 3)[:, 1:, 1:, 1:, 1:, 1:]}


def _pairs_by_column(inputs: Inputs) -> Arguments:
    return copy_call(inputs) | {"pairs": inputs.distinct(9, 8).view(2, 4).T}


def _copy_past_32_bit_offsets(inputs: Inputs) -> Arguments:
    cache = inputs.empty(2**17 + 2, 16, 8, 128)
    cache[-2] = inputs.normal(16, 8, 128)
    pairs = inputs.indices([[len(cache) - 2, len(cache) - 1]], torch.int32)
    return {"source": cache, "target": cache, "pairs": pairs}


COPY_BLOCKS = (
    Case("plain", copy_call),
    Case("copy on write, all layers", partial(copy_call, shape=(3, 2, 9, 16, 2, 64), dim=2, within=True), replay=True),
    Case("one block to several, and to itself", partial(copy_call, pairs=[[4, 0], [4, 8], [4, 4]], within=True)),
    Case("to a smaller cache", _to_a_smaller_cache),
    Case("between layouts", _between_layouts),
    Case("between the halves of one tensor", _between_halves),
    Case("odd sizes, blocks last", partial(copy_call, shape=(3, 7, 9), dim=-1, index=torch.int32)),
    Case("blocks of one element", partial(copy_call, shape=(9,))),
    Case("five strides in a block", _with_five_strides),
    Case("pairs by column", _pairs_by_column),
    Case("misaligned", misaligned(copy_call)),
    Case("gaps between elements", spread(copy_call)),
    Case("no pairs", partial(copy_call, count=0)),
    Case("bad blocks", partial(copy_call, pairs=[[0, 1], [9, 2], [3, -1], [4, 2**32 + 5]]), bad_indices=True),
    Case("only bad blocks", partial(copy_call, pairs=[[-1, 2]]), bad_indices=True),
    Case("70000 pairs", partial(copy_call, shape=(140000, 64), count=70000, within=True), large=True),
    Case("past 32-bit offsets", _copy_past_32_bit_offsets, dtypes=[torch.float16], large=True),
)


def read_workload(inputs: Inputs, model: Workload) -> Arguments:
    return _filled(inputs, write.model_destination(inputs, model)) | {"dtype": inputs.dtype}


def copy_workload(inputs: Inputs, model: Workload) -> Arguments:
    """Copy on write, of one block for each token."""
    block = write.model_destination(inputs, model)["key_cache"][0]
    cache = inputs.normal(2 * model.tokens, *block.shape, dtype=block.dtype)
    return {"source": cache, "target": cache, "pairs": inputs.distinct(len(cache), len(cache)).view(-1, 2)}
