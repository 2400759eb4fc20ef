"""The host's time for an eager call: with one shape, and with a shape never seen before in every call.

The inputs are small, so the device is never the bottleneck. The entrants take turns in each round.
"""

import statistics
import time
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import product
from types import SimpleNamespace

import torch
from torch import Tensor

from benchmarks import attention_peers, peers
from benchmarks.record import Record
from benchmarks.rows import TOLERANCE
from opreg import PagedBatch, RotaryEmbedding, registry
from opreg.core.call import as_tuple, map_tensors
from opreg.core.spec import Arguments
from opreg.runtime.dispatch.comparison import largest_error
from opreg.runtime.dispatch.state import state
from opreg.tuning.timing import Thunk

ROUNDS, CALLS = 9, 300  # the first round is not counted
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# On the CPU, a call's own work must be small too.
HEADS, SIZE, MOST_TOKENS = ((32, 8, 8), 128, CALLS) if DEVICE.type == "cuda" else ((2, 1, 1), 64, 4)

Entrant = Callable[[str, SimpleNamespace], Thunk | None]


@cache
def _constants() -> tuple[Tensor, ...]:
    """A table, two caches of 1024 blocks, and memory for any QKV."""
    table = RotaryEmbedding(SIZE, SIZE, 4096, 500000).to(DEVICE).cos_sin_cache
    caches = torch.randn(2, 1024, 16, HEADS[1], SIZE, device=DEVICE).bfloat16()
    return table, *caches, torch.randn(2**22, device=DEVICE).bfloat16()


def step(op: str, number: int) -> Arguments:
    """No two numbers give the same metadata: when the token counts run out, the rows move further apart."""
    table, key_cache, value_cache, memory = _constants()
    caches = {"key_cache": key_cache, "value_cache": value_cache}
    indices = partial(torch.arange, dtype=torch.int32, device=DEVICE)
    if op == "paged_attention":
        lap, sequences = divmod(number, 8 if DEVICE.type == "cuda" else 2)
        sequences, keys = sequences + 1, 100 + lap if DEVICE.type == "cuda" else 9
        blocks = indices(sequences * -(-keys // 16)).view(sequences, -1)
        batch = PagedBatch(blocks, indices(sequences).fill_(keys), max_q_len=1, max_kv_len=100 + lap)
        return {"query": memory[: sequences * HEADS[0] * SIZE].view(sequences, -1, SIZE), "batch": batch} | caches
    lap, tokens = divmod(number, MOST_TOKENS)
    qkv = memory.as_strided((tokens + 1, sum(HEADS), SIZE), ((sum(HEADS) + lap) * SIZE, SIZE, 1))
    query, key, value = qkv.split(HEADS, dim=1)
    rotation = {"positions": indices(tokens + 1).long(), "query": query, "head_size": SIZE, "cos_sin_cache": table}
    write = {"value": value, "slot_mapping": indices(tokens + 1).long()} | caches
    parts: dict[str, Arguments] = {"rope": rotation | {"inplace": True}, "kv_cache_write": write}
    return {"key": key} | parts.get(op, rotation | write)


def ours(backend: str | None, op: str, a: SimpleNamespace) -> Thunk:
    """Making the step's `PagedBatch` is timed too."""
    spec, operator = state.catalog.spec(op), registry.get(op, backend=backend)
    given = {name: value for name, value in vars(a).items() if value is not spec.signature.parameters[name].default}
    if batch := given.pop("batch", None):
        members = batch.members()
        return lambda: operator(**given, batch=PagedBatch(**members))
    return partial(operator, **given)


def check(op: str, entrant: Entrant) -> None:
    spec = state.catalog.spec(op)

    def outputs(entrant: Entrant) -> list[Tensor]:
        arguments = spec.bind(**map_tensors(torch.clone, step(op, 3)))
        call = entrant(op, SimpleNamespace(**arguments))
        assert call
        results = as_tuple(call())
        return [arguments[name] for name in spec.written(spec.describe(arguments))] or list(results)

    for actual, expected in zip(outputs(entrant), outputs(partial(ours, "reference")), strict=True):
        largest_error(op, actual, expected, TOLERANCE)


def times(op: str, entrants: dict[str, Entrant]) -> dict[tuple[str, str], float]:
    """Median microseconds a call, by entrant and by "seen" or "new". "seen" repeats the calls of "new"."""
    spec, wait = state.catalog.spec(op), torch.get_device_module(DEVICE).synchronize
    samples: dict[tuple[str, str], list[float]] = {key: [] for key in product(entrants, ("new", "seen"))}
    for first in range(0, ROUNDS * CALLS, CALLS):
        steps = [SimpleNamespace(**spec.bind(**step(op, number))) for number in range(first, first + CALLS)]
        for name, shapes in samples:
            calls = [call for arguments in steps if (call := entrants[name](op, arguments))]
            wait()
            start = time.perf_counter()
            for call in calls:
                call()
            wait()
            samples[name, shapes].append((time.perf_counter() - start) * 1e6 / len(calls))
    return {key: statistics.median(values[1:]) for key, values in samples.items()}


def entrants_for(op: str) -> Iterator[tuple[str, Entrant]]:
    found: dict[str, Entrant] = {"opreg": partial(ours, None)}
    if DEVICE.type == "cuda":
        found["triton"] = partial(ours, "triton")
        found |= {"FA3": attention_peers.fa3} if op == "paged_attention" else {"vLLM": peers.vllm}
    for name, entrant in found.items():
        try:
            check(op, entrant)
        except ImportError as error:
            print(f"{name} is missing: {error}")
        else:
            yield name, entrant


def main() -> None:
    record = Record("eager", DEVICE)
    for op in ("rope", "kv_cache_write", "rope_kv_write", "paged_attention"):
        found = times(op, entrants := dict(entrants_for(op)))
        for shapes in ("seen", "new"):
            record.add(f"{op}, {shapes}", {name: found[name, shapes] for name in entrants}, ["vLLM", "FA3"])
    record.show()


if __name__ == "__main__":
    main()
