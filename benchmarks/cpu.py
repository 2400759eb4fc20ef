"""The cpp backend against its yardsticks. The entrants of a row take turns, so that they share the noise."""

import statistics
import time
from collections.abc import Iterator
from functools import partial
from typing import Annotated, Any

import torch
import typer
from torch.nn.functional import scaled_dot_product_attention

from opreg import Inputs, registry
from opreg.core import machine
from opreg.core.workload import Workload
from opreg.ops.attention.cases import paged as paged_attention
from opreg.ops.kv_cache.cases import rope_write as rope_kv_write
from opreg.ops.rope import cases as rope
from opreg.runtime.state import state
from opreg.tuning.timing import Thunk

Row = tuple[str, dict[str, Any]]  # cpp comes first, then the yardstick
INPUTS = Inputs("cpu", torch.bfloat16)


def in_turn(entrants: dict[str, Thunk], rounds: int) -> dict[str, float]:
    """Median seconds."""
    samples: dict[str, list[float]] = {name: [] for name in entrants}
    for _ in range(rounds + 1):
        for name, call in entrants.items():
            start = time.perf_counter()
            call()
            samples[name].append(time.perf_counter() - start)
    return {name: statistics.median(times[1:]) for name, times in samples.items()}


def on(backend: str, op: str, arguments: dict[str, Any]) -> Thunk:
    registry.get(op).check(**arguments, backend=backend)
    return partial(registry.get(op, backend=backend), **arguments)


def compiled(op: str, arguments: dict[str, Any]) -> Thunk:
    """The torch backend's own code, through Inductor."""
    return partial(torch.compile(state.catalog.variants(state.catalog.spec(op), "torch")[0].function), **arguments)


def operator_rows() -> Iterator[Row]:
    rotation = rope.call(INPUTS, (2048,), (40, 0), inplace=True)
    copy = partial(rotation["query"].clone().copy_, rotation["query"])
    yield (
        "rope in place, 2048 x 40 x 128",
        {"cpp": on("cpp", "rope", rotation), "copy_": copy} | _in_torch("rope", rotation),
    )

    decode = paged_attention.call(INPUTS, [2048] * 8, heads=(32, 8))
    blocks = decode["batch"].block_table[:, :128]
    dense = [decode[name][blocks].flatten(1, 2).transpose(1, 2).contiguous() for name in ("key_cache", "value_cache")]
    sdpa = partial(scaled_dot_product_attention, decode["query"].view(8, 8, 4, 128), *dense)
    entrants = {"cpp": on("cpp", "paged_attention", decode), "dense scaled_dot_product_attention": sdpa}
    yield "paged decode, 8 x 2048", entrants | _in_torch("paged_attention", decode)

    token = rope_kv_write.workload(INPUTS, Workload())
    yield ("rope_kv_write, one token", {"cpp": on("cpp", "rope_kv_write", token)} | _in_torch("rope_kv_write", token))


def _in_torch(op: str, arguments: dict[str, Any]) -> dict[str, Thunk]:
    return {"torch": on("torch", op, arguments), "compiled torch": compiled(op, arguments)}


def decode_rates(name: str, steps: int = 32, rounds: int = 3) -> dict[str, float]:
    """Tokens a second after the first token, for 4 prompts of 500."""
    from examples.engine import Engine, Request, load, model_of

    model = load(name, torch.float32)
    decoder, prompts = model_of(model), torch.randint(100, 10000, (4, 500))
    marks: list[float] = []

    def ours(backend: str) -> None:
        engine = Engine(decoder, blocks=256, max_batch=len(prompts))
        for prompt in prompts.tolist():
            engine.add(Request(prompt, steps + 1))
        with registry.use(prefer=[backend]):
            marks.extend(time.perf_counter() for _ in iter(engine.step, False))

    def mark(tokens: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        marks.append(time.perf_counter())
        return scores

    lengths = {"min_new_tokens": steps + 1, "max_new_tokens": steps + 1}
    theirs = partial(
        model.generate,
        prompts,
        attention_mask=torch.ones_like(prompts),
        logits_processor=[mark],
        do_sample=False,
        **lengths,
    )
    entrants: dict[str, Thunk] = {"cpp": partial(ours, "cpp"), "transformers": theirs, "torch": partial(ours, "torch")}
    rates: dict[str, list[float]] = {name: [] for name in entrants}
    for _ in range(rounds):
        for entrant, run in entrants.items():
            marks.clear()
            run()
            rates[entrant].append(len(prompts) * steps / (marks[-1] - marks[0]))
    return {entrant: statistics.median(values) for entrant, values in rates.items()}


def main(model: Annotated[str, typer.Option(help="For the last row.")] = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    def show(title: str, figures: dict[str, float], unit: str) -> None:
        ours, yardstick, *_ = figures.values()
        listed = ", ".join(f"{name} {value:.4g}" for name, value in figures.items())
        print(f"{title}: {listed} {unit}; ratio {ours / yardstick:.2f}")

    print(f"{machine.hardware(torch.device('cpu'))}, {torch.get_num_threads()} threads, torch {torch.__version__}")
    for title, entrants in operator_rows():
        show(title, {name: seconds * 1e3 for name, seconds in in_turn(entrants, rounds=30).items()}, "ms")
    show("the example's decode", decode_rates(model), "tokens/s")


if __name__ == "__main__":
    typer.run(main)
