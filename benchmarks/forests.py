"""Decodes behind a prefix cache, whose block tables begin alike. opreg and FA3 see only the table, with shuffled rows.

FA3 also runs as a cascade that is told the tree: a call for each level, on rows that are sorted for free, and merges.
"""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import lru_cache, partial
from itertools import accumulate
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks import attention_peers, sample
from benchmarks.architectures import MODELS
from benchmarks.drawn import GAIN, Dice
from benchmarks.peers import vllm_ops
from benchmarks.rows import BLOCK_SIZE, DEVICE, TOLERANCE, Model, Row
from benchmarks.steps import CAP_TOLERANCE, LAYERS
from opreg import PagedBatch
from opreg.core.spec import Arguments
from opreg.tuning.timing import Thunk

COUNT = 24
FAMILIES = ("llama3-8b", "llama3-70b", "qwen2.5-7b", "qwen3-235b", "gemma2-27b", "qwen3-next")


class Node(NamedTuple):
    blocks: list[int]
    keys: int
    sequences: int  # that have them


class Tables(NamedTuple):
    batch: PagedBatch
    levels: list[PagedBatch]  # each node is a sequence, with the queries of all below it
    rows: Tensor  # where each row of the batch's query lies in the sorted one
    blocks: int


@dataclass(frozen=True)
class Forest:
    model: Model
    levels: tuple[tuple[int, int], ...]  # the branches of each node, and the most keys that one has
    _: KW_ONLY
    queries: int = 1
    block_size: int = BLOCK_SIZE
    seed: int = 0

    def __call__(self) -> Arguments:
        model, tables = self.model, _tables(self)
        caches = [model.normal(tables.blocks, self.block_size, model.kv_heads, model.head_size) for _ in range(2)]
        return {
            "query": GAIN * model.normal(len(tables.rows), model.query_heads, model.head_size),
            "key_cache": caches[0],
            "value_cache": caches[1],
            "batch": tables.batch,
            "soft_cap": model.soft_cap,
        }

    def nodes(self) -> tuple[list[list[Node]], list[Node]]:
        """Each level's nodes, and each sequence's whole path. A node has at least half its keys, a leaf an eighth."""
        dice, levels, paths, used = Dice(self.seed), [list[Node]() for _ in self.levels], list[Node](), 0

        def grow(depth: int, path: Node) -> None:
            nonlocal used
            branches, most = self.levels[depth]
            is_leaf = depth + 1 == len(self.levels)
            for _ in range(branches):
                keys = dice.randint(most // (8 if is_leaf else 2), most)
                keys += self.queries if is_leaf else -keys % self.block_size
                blocks = list(range(used, used := used - (-keys // self.block_size)))
                longer, before = Node(path.blocks + blocks, path.keys + keys, 1), len(paths)
                paths.append(longer) if is_leaf else grow(depth + 1, longer)
                levels[depth].append(Node(blocks, keys, len(paths) - before))

        grow(0, Node([], 0, 1))
        return levels, paths

    def row(self, name: str, kind: str = "") -> Row:
        model, (levels, paths) = self.model, self.nodes()
        keys, tokens = sum(node.keys for level in levels for node in level), len(paths) * self.queries
        return Row(
            f"{name} " + " > ".join(f"{branches}x{most}" for branches, most in self.levels),
            "paged_attention",
            self,
            4 * model.head_size * (keys * model.kv_heads + tokens * model.query_heads),
            _outputs,
            attention_peers.FA3 | {"FA3 cascade": [partial(_cascade, self)]},
            flops=4 * model.head_size * model.query_heads * self.queries * sum(path.keys for path in paths),
            kind=kind,
            peer_tolerance=CAP_TOLERANCE if model.soft_cap else TOLERANCE,
            expected=sample.expected,
            layers=LAYERS,
        )


@lru_cache(maxsize=1)  # a row's sets of inputs share their batch, as a model's layers do
def _tables(forest: Forest) -> Tables:
    levels, paths = forest.nodes()
    every = [node for level in levels for node in level]
    places = torch.randperm(sum(len(node.blocks) for node in every), dtype=torch.int32)
    order = torch.randperm(len(paths))

    def batch(nodes: Sequence[Node]) -> PagedBatch:
        table = torch.nn.utils.rnn.pad_sequence([places[node.blocks] for node in nodes], batch_first=True).to(DEVICE)
        keys, queries = [node.keys for node in nodes], [node.sequences * forest.queries for node in nodes]
        bounds = table.new_tensor(list(accumulate(queries, initial=0)))
        return PagedBatch(table, table.new_tensor(keys), bounds, max_q_len=max(queries), max_kv_len=max(keys))

    rows = torch.arange(len(paths) * forest.queries).view(len(paths), -1)[order].flatten().to(DEVICE)
    shuffled = batch([paths[place] for place in order.tolist()])
    return Tables(shuffled, list(map(batch, levels)), rows, len(places))


def _outputs(a: SimpleNamespace, call: Thunk) -> list[Tensor]:
    result: Any = call()
    return sample.outputs(a, lambda: result[0][result[1]] if isinstance(result, tuple) else result)


def _cascade(forest: Forest, op: str, a: SimpleNamespace) -> Thunk:
    """It returns the sorted result and `Tables.rows`, since putting the rows back is not timed."""
    tables = _tables(forest)
    query = torch.empty_like(a.query).index_copy_(0, tables.rows, a.query)
    levels = [{"query": query, "batch": level, "causal": level is tables.levels[-1]} for level in tables.levels]
    parts: list[Any] = [attention_peers.fa3(op, SimpleNamespace(**vars(a) | level), with_lse=True) for level in levels]
    merge = vllm_ops()._C.merge_attn_states

    def attend() -> Any:
        out, lse = parts[0]()
        for part in parts[1:]:
            merged = torch.empty_like(out), torch.empty_like(lse)
            merge(*merged, out, lse, *part(), None, None)
            out, lse = merged
        return out, tables.rows

    return attend


def _of(model: str, name: str, *levels: tuple[int, int]) -> Row:
    return Forest(MODELS[model], levels).row(f"{model} {name}")


def drawn(seed: int) -> list[Row]:
    dice, rows = Dice(seed), []
    for number in range(COUNT):
        name, ranks = dice.choice(FAMILIES), dice.weighted({1: 2, 2: 1})
        whole = MODELS[name]
        model = replace(whole, query_heads=whole.query_heads // ranks, kv_heads=whole.kv_heads // ranks)
        system, prompts = (1, dice.size(1024, 32768)), (dice.size(2, 16), dice.size(1024, 16384))
        own = dice.size(128, 2048)
        samples = dice.size(4, 16), own
        kinds = {
            "system prompt": (system, (dice.size(8, 128), own)),
            "samples": (prompts, samples),
            "both": (system, prompts, samples),
        }
        kind, levels = list(kinds.items())[number % len(kinds)]
        queries, block_size = dice.weighted({1: 3, 4: 1}), dice.weighted({16: 3, 64: 1})
        forest = Forest(model, levels, queries=queries, block_size=block_size, seed=seed + number)
        rows.append(forest.row(f"#{number:02} {name} tp={ranks} q={queries} block={block_size}", kind))
    return rows


SUITES = {
    "prefixes": [
        _of("llama3-8b", "rollouts", (8, 4096), (16, 1024)),
        _of("qwen2.5-7b", "long rollouts", (32, 1024), (8, 4096)),
        _of("llama3-8b", "system prompt", (1, 16384), (64, 1024)),
        _of("llama3-70b", "agents", (1, 8192), (8, 32768), (4, 2048)),
        _of("gemma2-27b", "questions on documents", (4, 8192), (8, 256)),
        _of("llama3-8b", "beams", (1, 8192), (4, 128)),
    ]
}
