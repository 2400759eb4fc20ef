"""Random calls of `paged_attention` that mix decodes, prefills and every mask."""

import math
import random
from itertools import pairwise

import torch
from torch import float32

from opreg import Inputs, registry
from opreg.ops.attention.cases import dense, paged
from opreg_reference.formats import codings
from opreg_reference.mask import Mask, part


def random_batch(seed, dtype=float32, **traits):
    """Its lengths lie around the ends of panels, strips, tiles, jobs and splits. What no query sees is NaN."""
    draw, inputs = random.Random(seed), Inputs("cpu", dtype)
    q_lens = draw.choices([0, 1, 1, 2, 3, 5, 8, 16, 17, 25, 49, 97, 193], k=draw.randint(1, 4))
    kv_lens = [max(0, draw.choice([0, 16, 32, 128, 256, 700, queries]) + draw.randint(-1, 1)) for queries in q_lens]
    kv_heads = draw.choice([1, 2, 3])
    heads, block_size = kv_heads * draw.choice([1, 2, 3, 4, 7]), draw.choice([1, 7, 16, 48, 256])
    options = draw.choice([{"causal": False}, {}, {"window": draw.randint(1, 300)}])
    options |= {"layout": draw.choice(["NHD", "HND"]), "sinks": draw.random() < 0.3, "padding": draw.randint(0, 2)}
    arguments = paged.call(
        inputs, kv_lens, q_lens, (heads, kv_heads), block_size=block_size, return_lse=True, **options, **traits
    )
    tokens, starts = len(arguments["query"]), inputs.integers(700, len(arguments["query"])) - 100
    masks = {
        "key_range": torch.stack([starts, starts + draw.choice([1, 40, 500])], dim=1),
        "tree_mask": inputs.integers(2, tokens, 193).bool(),
        "alibi_slopes": dense.slopes(inputs, heads),
    }
    return spoil_unseen(arguments | {name: mask for name, mask in masks.items() if draw.random() < 0.3})


def spoil_unseen(arguments):
    def by_token(cache, coding):
        if coding:
            return coding.split(cache)[1].view(torch.bfloat16)
        return cache if arguments["layout"] == "NHD" else cache.transpose(1, 2)

    batch, pair = arguments["batch"], (arguments["key_cache"], arguments["value_cache"])
    caches = list(map(by_token, pair, codings(arguments.get("kv_format"))))
    blocks, size = caches[0].shape[:2]
    for table, keys, ends in zip(batch.block_table, batch.kv_lens.tolist(), pairwise(batch.cu_seqlens_q), strict=True):
        own = (part(arguments.get(name), slice(*ends)) for name in ("key_range", "tree_mask"))
        rules = arguments.get("causal", True), arguments.get("window"), *own
        seen = Mask(int(ends[1] - ends[0]), keys, table.device, *rules).seen_keys()
        table[~torch.isin(torch.arange(len(table)), seen.nonzero() // size)] = paged.NO_BLOCK
        for key in (~seen).nonzero()[:, 0].tolist():
            for cache in caches if table[key // size] < blocks else ():
                cache[table[key // size], key % size] = math.nan
    return arguments


def check_on_cpp(seeds, dtype, **traits):
    for seed in seeds:
        arguments = random_batch(seed, dtype, **traits)
        assert registry.get("paged_attention").check(**arguments, backend="cpp") < 0.02, seed
