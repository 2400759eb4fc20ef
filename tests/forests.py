"""Random calls of `paged_attention` on forests of shared prefixes."""

import random

import torch

from opreg import Inputs
from opreg.ops.attention.cases import forests
from opreg.ops.attention.cases.forests import Branch


def random_forest(draw, count, longest, q_lens):
    """Sequences branch off each other anywhere, mostly at a few favourite places. Some end inside their parent."""
    branches, places = [], [draw.randint(longest // 4, longest) for _ in range(3)]
    for _ in range(count):
        queries = draw.choice(q_lens)
        if not branches or draw.random() < 0.1:
            branches.append(Branch(draw.choice([0, 5, *[longest + draw.randint(0, 90)] * 6]), queries))
            continue
        parent = draw.randrange(len(branches))
        shared = min(draw.choice([*places, draw.randint(0, longest)]), branches[parent].keys)
        keys = shared + draw.choice([0, queries, draw.randint(1, 150), draw.randint(1, longest // 2)])
        branches.append(Branch(keys, queries, parent, shared))
    return branches


def random_call(seed, device, dtype, count=12, longest=700, **fixed):
    draw, inputs = random.Random(seed), Inputs(device, dtype, seed)
    q_lens = draw.choice([[1], [1], [4], [1, 1, 2, 16, 0], [1, 1, 1, 1, 3, 17, 40]])
    options = draw.choice([{}, {}, {"causal": False}, {"window": draw.randint(longest // 2, 2 * longest)}]) | {
        "heads": draw.choice([(1, 1), (4, 2), (7, 1), (8, 4), (20, 1)]),
        "block_size": draw.choice([1, 5, 16, 16, 48, 256]),
        "layout": draw.choice(["NHD", "HND"]),
        "padding": draw.choice([0, 0, 3]),
        "sinks": draw.random() < 0.4,
        "index": draw.choice([torch.int32, torch.int64]),
    }
    has_tree = fixed.pop("has_tree", False)
    arguments = forests.call(inputs, random_forest(draw, count, longest, q_lens), **options | fixed)
    if has_tree:
        arguments["tree_mask"] = inputs.integers(3, len(arguments["query"]), max(q_lens)) > 0
    return arguments
