"""The rows for recurrent layers, with Qwen3.5's heads. As a command, it times a whole decode of such a layer."""

import math
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import accumulate
from statistics import median
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import opreg
from benchmarks import recurrent_peers
from benchmarks.peers import Peer
from benchmarks.record import Record
from benchmarks.rows import DEVICE, LLAMA, Row
from opreg.core.spec import Arguments
from opreg.tuning.timing import device_time, sets_needed

SIZE, HEADS = 128, (16, 32)  # of the keys and of the values, as in Qwen3.5 9B
CHANNELS = (2 * HEADS[0] + HEADS[1]) * SIZE
PROMPTS = {"1x1024": [1024], "1x8192": [8192], "16 ragged": [37 + 63 * (7 * i % 16) for i in range(16)]}
BATCHES = (1, 16, 64, 256)
# Each model's heads, and whether it has a gate for each channel.
MODELS = {"qwen3.5-9b": (HEADS, False), "qwen3.5-27b": ((16, 48), False), "kimi-linear": ((32, 32), True)}
RULE_TOLERANCE = opreg.Tolerance(rtol=2**-4)  # the operator's bound in bfloat16

normal = LLAMA.normal


def _result(a: SimpleNamespace, call: Callable[[], Any]) -> list[Tensor]:
    return [call().reshape((a.x if hasattr(a, "x") else a.value).shape)]


def _batch(lengths: Sequence[int]) -> opreg.StateBatch:
    slots = torch.randperm(len(lengths), dtype=torch.int32, device=DEVICE) + 1  # vLLM reserves slot 0
    return opreg.StateBatch(slots, None if max(lengths) == 1 else _bounds(*lengths))


@cache
def _bounds(*lengths: int) -> Tensor:
    """One tensor for all sets, as for all layers of a step. FLA keeps its plans for only the last few."""
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=DEVICE)


def _conv(name: str, lengths: Sequence[int]) -> Row:
    def make() -> Arguments:
        state = normal(len(lengths) + 1, 3, CHANNELS).mT
        return {
            "x": normal(sum(lengths), CHANNELS),
            "weight": normal(CHANNELS, 4),
            "state": state,
            "batch": _batch(lengths),
        }

    moved = 2 * CHANNELS * (2 * sum(lengths) + 6 * len(lengths) + 4)
    return Row(f"conv {name}", "causal_conv1d", make, moved, _result, recurrent_peers.CONV, kind="convolution")


def _rule(
    name: str,
    lengths: Sequence[int],
    gates: Callable[[], Arguments],
    peers: Mapping[str, Sequence[Peer]],
    heads: tuple[int, int],
    state_dtype: torch.dtype = torch.float32,
) -> Row:
    def make() -> Arguments:
        counts = heads[0], heads[0], heads[1]
        rows = dict(
            zip(("query", "key", "value"), normal(sum(lengths), sum(counts), SIZE).split(counts, 1), strict=True)
        )
        state = normal(len(lengths) + 1, heads[1], SIZE, SIZE).to(state_dtype) * 0.1
        return rows | {"state": state, "batch": _batch(lengths)} | gates()

    moved = 4 * sum(lengths) * sum(heads) * SIZE + 2 * len(lengths) * heads[1] * SIZE**2 * state_dtype.itemsize
    flops = 7 * sum(lengths) * heads[1] * SIZE**2
    row = Row(name, "gated_delta_rule", make, moved, _result, peers, flops=flops, kind=name.split()[0])
    return replace(row, tolerance=RULE_TOLERANCE, peer_tolerance=RULE_TOLERANCE)


def _decode(count: int, note: str = "", heads: tuple[int, int] = HEADS, **options: Any) -> Row:
    """From the projections, of which each kernel makes the gates itself."""

    def gates() -> Arguments:
        weights = {"a_log": normal(heads[1]).float() * 0.5 - 2, "dt_bias": normal(heads[1]), "sigmoid_beta": True}
        return {"log_decay": normal(count, heads[1]), "beta": normal(count, heads[1])} | weights

    return _rule(f"decode B={count}{note}", [1] * count, gates, recurrent_peers.DECODE, heads, **options)


def _prefill(name: str, lengths: Sequence[int], heads: tuple[int, int] = HEADS, by_channel: bool = False) -> Row:
    """The gates are finished, and the rows contiguous and normalised, as vLLM's convolution leaves them."""

    def gates() -> Arguments:
        shape = sum(lengths), heads[1]
        rates = -torch.logspace(-4, 0, heads[1], device=DEVICE)[:, None]
        log_decay = (torch.rand(*shape, SIZE if by_channel else 1, device=DEVICE) * rates).squeeze(2)
        units = {name: functional.normalize(normal(shape[0], heads[0], SIZE), dim=2) for name in ("query", "key")}
        return units | {"value": normal(*shape, SIZE), "log_decay": log_decay, "beta": torch.rand(shape, device=DEVICE)}

    return _rule(name, lengths, gates, recurrent_peers.PREFILL, heads)


ROWS = [
    *map(_decode, BATCHES),
    _decode(64, ", bfloat16 state", state_dtype=torch.bfloat16),
    _decode(16, ", 48 value heads", (16, 48)),
    *(_prefill(f"prefill {name}", lengths) for name, lengths in PROMPTS.items()),
    *(_conv(f"B={count}", [1] * count) for count in BATCHES),
    *(_conv(name, lengths) for name, lengths in PROMPTS.items()),
]


def drawn_rows(seed: int) -> list[Row]:
    """Up to 16 prompts of up to 8192 tokens together, on all or a quarter of a model's heads."""
    dice, rows = random.Random(seed), []
    for model, (heads, by_channel) in [*MODELS.items()] * 4:
        gpus, count = dice.choice([1, 4]), dice.choice([1, 2, 4, 8, 16])
        lengths = [round(math.exp(dice.uniform(math.log(32), math.log(8192 / count)))) for _ in range(count)]
        name = f"{'KDA' if by_channel else 'prefill'} {model}/{gpus}: {sum(lengths)} tokens in {count}"
        row = _prefill(name, lengths, (heads[0] // gpus, heads[1] // gpus), by_channel)
        rows.append(replace(row, peers={"FLA": recurrent_peers.PREFILL["FLA"]}))
    return rows


def _whole_decodes(count: int) -> dict[str, Callable[[], Any]]:
    """From the projections to the normed result. All get the same numbers, and a state of their own."""

    def inputs() -> tuple[SimpleNamespace, SimpleNamespace, Tensor, Tensor]:
        torch.manual_seed(0)
        conv, rule = (SimpleNamespace(**row.make()) for row in (_conv("", [1] * count), _decode(count)))
        return conv, rule, normal(count, HEADS[1], SIZE), normal(SIZE)

    def ours(conv: SimpleNamespace, rule: SimpleNamespace, gate: Tensor, weight: Tensor) -> Tensor:
        rows = opreg.causal_conv1d(**vars(conv)).view(count, -1, SIZE).split([HEADS[0], *HEADS], dim=1)
        heads = opreg.gated_delta_rule(**vars(rule) | dict(zip(("query", "key", "value"), rows, strict=True)))
        return opreg.rms_norm(heads, weight, gate=gate)

    return {"opreg": partial(ours, *inputs())} | {name: make(*inputs()) for name, make in recurrent_peers.WHOLE.items()}


def main() -> None:
    record = Record("recurrent-layer", DEVICE)
    for count in BATCHES[:2]:
        sets = [_whole_decodes(count) for _ in range(sets_needed(_decode(count).moved_bytes))]
        ours, *theirs = (call().float().flatten() for call in sets[0].values())
        assert all((each - ours).norm() < 0.02 * ours.norm() for each in theirs), "the results differ"
        rounds = [{name: device_time([each[name] for each in sets], DEVICE).median for name in sets[0]} for _ in "abc"]
        times = {name: median(each[name] for each in rounds) for name in sets[0]}
        record.add(f"B={count}", times, recurrent_peers.WHOLE)
    record.show()


if __name__ == "__main__":
    main()
