"""Attention calls, described by their sizes. Calling a description makes one set of random inputs."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import torch

from benchmarks import attention_peers, sample
from benchmarks.attention_peers import Peers
from benchmarks.rows import BLOCK_SIZE, DEVICE, E4M3, TOLERANCE, Model, Row, stored_bytes
from opreg import PagedBatch, Tolerance, empty_kv_cache, kv_cache_write
from opreg.core.spec import Arguments
from opreg.kit import KvFormat

MOST_BYTES = 16 * 2**30  # that all of a row's caches may hold
LAYERS = 32  # that share one plan
MOST_LAYER_PRODUCTS = 10**10  # in a larger call, the plan's share is small anyway
FLOAT8_TOLERANCE = Tolerance(rtol=2**-3)  # FA3 rounds the softmax's weights to float8
PACKED_TOLERANCE = Tolerance(rtol=2**-5)  # the operator's own bound on a small cache, in bfloat16
CAP_TOLERANCE = Tolerance(rtol=2**-4)  # the peers' approximate tanh shows on large scores


class Lengths(NamedTuple):
    """Those of one sequence."""

    queries: int
    keys: int  # the queries' own included


def even(sequences: int, keys: int, queries: int = 1) -> tuple[Lengths, ...]:
    return (Lengths(queries, keys),) * sequences


def prompts(sequences: int, tokens: int) -> tuple[Lengths, ...]:
    return even(sequences, tokens, tokens)


@dataclass(frozen=True)
class Step:
    """A call of `paged_attention`, on shuffled blocks."""

    model: Model
    lengths: tuple[Lengths, ...]
    _: KW_ONLY
    block_size: int = BLOCK_SIZE
    float8: bool = False  # the cache
    float8_query: bool = False  # on such a cache
    kv_format: KvFormat | None = None
    latent: bool = False  # MLA: the values are the keys' first elements
    causal: bool = True
    gain: float = 1.0  # multiplies the query, so it is the scores' standard deviation
    options: Callable[["Step"], Arguments] | None = None  # makes further arguments

    def __call__(self) -> Arguments:
        model, stored = self.model, E4M3 if self.float8 else self.model.dtype
        slots = sum(_block_counts(self.lengths, self.block_size)), self.block_size, model.kv_heads
        query = self.gain * model.normal(self.tokens, model.query_heads, model.head_size)
        keys = model.normal(*slots, model.head_size).to(stored)
        values = keys[..., : self.value_size] if self.latent else model.normal(*slots, self.value_size).to(stored)
        arguments: Arguments = {
            "query": query.to(stored).to(model.dtype),  # so that a peer's float8 query has the same values
            "key_cache": keys,
            "value_cache": values,
            "batch": _batch(self.lengths, self.block_size),
            "causal": self.causal,
        }
        if self.kv_format:
            caches = empty_kv_cache(*keys.shape, kv_format=self.kv_format, device=keys.device)
            every_slot = torch.arange(slots[0] * slots[1], device=keys.device)
            kv_cache_write(keys.flatten(0, 1), values.flatten(0, 1), *caches, every_slot, kv_format=self.kv_format)
            arguments |= {"key_cache": caches[0], "value_cache": caches[1], "kv_format": self.kv_format}
        one = torch.ones(1, device=DEVICE)
        if self.float8:
            arguments |= {"k_scale": one, "v_scale": one}
        if self.float8_query:
            arguments |= {"query": query.to(stored), "q_scale": one}
        return arguments | _options(model) | (self.options(self) if self.options else {})

    @property
    def tokens(self) -> int:
        return sum(each.queries for each in self.lengths)

    @property
    def value_size(self) -> int:
        return self.model.value_size or self.model.head_size

    def row(self, name: str, peers: Peers | None = None, kind: str = "") -> Row:
        model, sizes = self.model, self.model.head_size + self.value_size
        stored_sizes = model.head_size, 0 if self.latent else self.value_size
        key_bytes = model.kv_heads * stored_bytes(stored_sizes, 1 if self.float8 else 2, self.kv_format)
        seen_keys = sum(min(keys, (model.window or keys) + queries - 1) for queries, keys in self.lengths)
        scores = sum(_scores(each, self.causal, model.window) for each in self.lengths)
        is_saturated = model.soft_cap and self.gain > 1
        return Row(
            name,
            "paged_attention",
            self,
            seen_keys * key_bytes + 2 * self.tokens * model.query_heads * sizes,
            sample.outputs,
            self._peers() if peers is None else peers,
            flops=2 * scores * model.query_heads * sizes,
            kind=kind,
            most_sets=max(2, MOST_BYTES // (key_bytes * sum(each.keys for each in self.lengths))),
            layers=LAYERS * (scores * model.query_heads * sizes < MOST_LAYER_PRODUCTS),
            tolerance=PACKED_TOLERANCE if self.kv_format else TOLERANCE,
            peer_tolerance=FLOAT8_TOLERANCE if self.float8 else CAP_TOLERANCE if is_saturated else TOLERANCE,
            expected=sample.expected,
        )

    def _peers(self) -> Peers:
        """FlashInfer takes a minute to build each variant, so it joins only on those of the suite `attention`."""
        model = self.model
        if self.latent:
            return attention_peers.FA3 | attention_peers.FLASHMLA
        is_built = model.head_size == 128 or (model.head_size == 256 and model.soft_cap)
        is_plain = not (self.float8 or model.window or model.has_sinks)
        return attention_peers.FA3 | (attention_peers.FLASHINFER_PAGED if is_built and is_plain else {})


@dataclass(frozen=True)
class Dense:
    """A call of `attention` on a batch of whole sequences."""

    model: Model
    sequences: int
    tokens: int  # of each
    causal: bool = True

    def __call__(self) -> Arguments:
        model, rows = self.model, (self.sequences, self.tokens)
        return _options(model) | {
            "query": model.normal(*rows, model.query_heads, model.head_size),
            "key": model.normal(*rows, model.kv_heads, model.head_size),
            "value": model.normal(*rows, model.kv_heads, model.value_size or model.head_size),
            "causal": self.causal,
        }

    def row(self, name: str, kind: str = "") -> Row:
        model = self.model
        sizes = model.head_size + (model.value_size or model.head_size)
        scores = self.sequences * _scores(Lengths(self.tokens, self.tokens), self.causal, model.window)
        return Row(
            f"{name} {self.sequences}x{self.tokens}",
            "attention",
            self,
            2 * self.sequences * self.tokens * (model.query_heads + model.kv_heads) * sizes,
            sample.outputs,
            attention_peers.FA3 | attention_peers.SDPA,
            flops=2 * scores * model.query_heads * sizes,
            kind=kind,
            expected=sample.expected,
        )


def label(lengths: Sequence[Lengths]) -> str:
    """Such as "1x8192 q=2048 + 48x2048", for sequences x keys."""
    parts = []
    for each in dict.fromkeys(lengths):
        queries = f" q={each.queries}" if 1 < each.queries < each.keys else ""
        parts.append(f"{lengths.count(each)}x{each.keys}{queries}")
    if len(parts) <= 2:
        return " + ".join(parts)
    queries_in_all, keys_in_all = map(sum, zip(*lengths, strict=True))
    return f"B={len(lengths)} T={queries_in_all} keys={keys_in_all}"


def _options(model: Model) -> Arguments:
    sinks = model.normal(model.query_heads) if model.has_sinks else None
    return {"soft_cap": model.soft_cap, "window": model.window, "scale": model.scale, "sinks": sinks}


def _scores(lengths: Lengths, causal: bool, window: int | None) -> int:
    """About how many of one head's scores are visible."""
    queries, keys = lengths
    return queries * min(keys - queries // 2, window or keys) if causal else queries * keys


def _block_counts(lengths: Sequence[Lengths], block_size: int) -> list[int]:
    return [-(-each.keys // block_size) for each in lengths]


@lru_cache(maxsize=1)  # a row's sets of inputs share their batch, as a model's layers do
def _batch(lengths: tuple[Lengths, ...], block_size: int) -> PagedBatch:
    queries, keys = zip(*lengths, strict=True)
    counts = _block_counts(lengths, block_size)
    shuffled = torch.randperm(sum(counts), dtype=torch.int32).split(counts)
    table = torch.nn.utils.rnn.pad_sequence(list(shuffled), batch_first=True).to(DEVICE)
    bounds = table.new_tensor(list(accumulate(queries, initial=0))) if max(queries) > 1 else None
    return PagedBatch(table, table.new_tensor(keys), bounds, max_q_len=max(queries), max_kv_len=max(keys))
