"""The cpp backend against its yardsticks. The entrants of a row take turns, so that they share the noise."""

import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Annotated, Any

import torch
import typer
from torch.nn.functional import pad, scaled_dot_product_attention

import opreg
from benchmarks.record import Record
from opreg import Inputs, registry
from opreg.core.dtypes import dtype_name
from opreg.core.spec import Arguments
from opreg.ops.attention.cases import forests, paged
from opreg.ops.kv_cache.cases import rope_write as rope_kv_write
from opreg.ops.recurrent.cases import delta_rule
from opreg.ops.recurrent.cases.batches import Step
from opreg.ops.rope import cases as rope
from opreg.ops.workload import Workload
from opreg.runtime.dispatch.state import state
from opreg.tuning.timing import Thunk
from opreg_reference.formats import FORMATS

Row = tuple[str, dict[str, float]]  # milliseconds; cpp comes first, then its peers
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DTYPES = (torch.float32, torch.bfloat16)
LLAMA: dict[str, Any] = {"heads": (32, 8), "sizes": (128, 128)}
SMOLLM: dict[str, Any] = {"heads": (9, 3), "sizes": (64, 64)}


def in_turn(entrants: dict[str, Thunk], rounds: int = 30) -> dict[str, float]:
    """Median milliseconds."""
    samples: dict[str, list[float]] = {name: [] for name in entrants}
    for _ in range(rounds + 1):
        for name, call in entrants.items():
            start = time.perf_counter()
            call()
            samples[name].append(time.perf_counter() - start)
    return {name: statistics.median(times[1:]) * 1e3 for name, times in samples.items()}


def on(backend: str, op: str, arguments: Arguments) -> Thunk:
    registry.get(op).check(**arguments, backend=backend)
    return partial(registry.get(op, backend=backend), **arguments)


def in_torch(op: str, arguments: Arguments) -> dict[str, Thunk]:
    """The torch backend, and its own code through Inductor."""
    function = state.catalog.variants(state.catalog.spec(op), "torch")[0].function
    return {"torch": on("torch", op, arguments), "compiled torch": partial(torch.compile(function), **arguments)}


def paged_on_cpp(arguments: Arguments) -> Thunk:
    return on("cpp", "paged_attention", arguments)


def dense_caches(arguments: Arguments, keys: int) -> list[torch.Tensor]:
    """The keys and values as SDPA reads them fastest: `[sequences, heads, keys, size]`, contiguous."""
    blocks = arguments["batch"].block_table[:, : keys // arguments["key_cache"].shape[1]]
    return [arguments[name][blocks].flatten(1, 2).transpose(1, 2).contiguous() for name in ("key_cache", "value_cache")]


def preamble() -> Iterator[Row]:
    inputs = Inputs("cpu", torch.bfloat16)
    rotation = rope.call(inputs, (2048,), (40, 0), inplace=True)
    copy = partial(rotation["query"].clone().copy_, rotation["query"])
    entrants: dict[str, Thunk] = {"cpp": on("cpp", "rope", rotation), "copy_": copy}
    yield "rope in place, 2048 x 40 x 128", in_turn(entrants | in_torch("rope", rotation))

    token = rope_kv_write.workload(inputs, Workload())
    assert token
    entrants = {"cpp": on("cpp", "rope_kv_write", token)}
    yield "rope_kv_write, one token", in_turn(entrants | in_torch("rope_kv_write", token))


def prefill() -> Iterator[Row]:
    for dtype, (shape, tokens) in product(DTYPES, [(LLAMA, 128), (LLAMA, 512), (LLAMA, 2048), (SMOLLM, 2048)]):
        arguments = paged.call(Inputs("cpu", dtype), [tokens], [tokens], **shape)
        query, (key, value) = arguments["query"].transpose(0, 1)[None].contiguous(), dense_caches(arguments, tokens)
        sdpa = partial(scaled_dot_product_attention, query, key, value, is_causal=True, enable_gqa=True)
        title = f"causal prefill of {tokens}, {shape['heads']} heads of {shape['sizes'][0]}, {dtype_name(dtype)}"
        yield title, in_turn({"cpp": paged_on_cpp(arguments), "dense SDPA": sdpa}, rounds=10)


def decode() -> Iterator[Row]:
    for dtype in DTYPES:
        arguments = paged.call(Inputs("cpu", dtype), [2048] * 8, **LLAMA)
        # A group's heads as the queries of one head: SDPA is slower with `enable_gqa`.
        query, (key, value) = arguments["query"].view(8, 8, 4, 128), dense_caches(arguments, 2048)
        sdpa = partial(scaled_dot_product_attention, query, key, value)
        yield (
            f"paged decode, 8 x 2048, {dtype_name(dtype)}",
            in_turn({"cpp": paged_on_cpp(arguments), "dense SDPA": sdpa}),
        )


def formats() -> Iterator[Row]:
    call: Callable[..., Arguments] = partial(paged.call, Inputs("cpu", torch.bfloat16), **LLAMA)
    for title, lengths in (("decode, 8 x 2048", ([2048] * 8,)), ("prefill of 512", ([512], [512]))):
        plain = paged_on_cpp(call(*lengths))
        for name in FORMATS:
            yield f"{title}, {name}", in_turn({name: paged_on_cpp(call(*lengths, kv_format=name)), "bfloat16": plain})


def prefixes() -> Iterator[Row]:
    for dtype in DTYPES:
        call: Callable[..., Arguments] = partial(forests.call, Inputs("cpu", dtype), return_lse=False, **LLAMA)
        shared, apart = call(forests.fan((1, 4096), (16, 64))), call(forests.fan((16, 4096 + 64)))
        title = f"16 samples on a prefix of 4096, {dtype_name(dtype)}"
        yield title, in_turn({"shared": paged_on_cpp(shared), "unshared": paged_on_cpp(apart)})


def mixed() -> Iterator[Row]:
    for dtype, (shape, keys, prompt) in product(DTYPES, [(SMOLLM, 128, 32), (LLAMA, 512, 256)]):
        call: Callable[..., Arguments] = partial(paged.call, Inputs("cpu", dtype), **shape)
        together = paged_on_cpp(call([keys] * 63 + [prompt], [1] * 63 + [prompt]))
        parts = paged_on_cpp(call([keys] * 63)), paged_on_cpp(call([prompt], [prompt]))
        title = f"63 decodes of {keys} and a prompt of {prompt}, {shape['heads']} heads, {dtype_name(dtype)}"
        yield title, in_turn({"together": together, "apart": partial(_each, parts)})


def _each(calls: tuple[Thunk, ...]) -> None:
    for call in calls:
        call()


def steps() -> Iterator[Row]:
    """The steepest step from n to n + 1 queries, against the time of n scaled by the work."""
    for dtype, heads in product(DTYPES, [(32, 8), (8, 8)]):
        arguments = paged.call(Inputs("cpu", dtype), [1024], [65], heads)
        batch, query = arguments["batch"], arguments["query"]
        calls = {
            n: arguments | {"query": query[:n], "batch": replace(batch, cu_seqlens_q=torch.tensor([0, n]))}
            for n in range(1, len(query) + 1)
        }
        times = list(in_turn({str(n): paged_on_cpp(call) for n, call in calls.items()}, rounds=15).values())
        n = max(range(1, len(times)), key=lambda n: times[n] / times[n - 1] * n / (n + 1))
        title = f"from {n} to {n + 1} queries on 1024 keys, {heads} heads, {dtype_name(dtype)}"
        yield title, {"cpp": times[n], "in proportion": times[n - 1] * (n + 1) / n}


def table() -> Iterator[Row]:
    narrow = paged.call(Inputs("cpu", torch.bfloat16), [128] * 63, **SMOLLM)
    entries = narrow["batch"].block_table
    wide = narrow | {"batch": replace(narrow["batch"], block_table=pad(entries, (0, 8192), value=-1))}
    yield (
        "63 decodes of 128, 8192 unused columns",
        in_turn({"with": paged_on_cpp(wide), "without": paged_on_cpp(narrow)}),
    )


def recurrent() -> Iterator[Row]:
    """Against transformers' functions, which take and return whole states, by key."""
    from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

    functions = {1024: qwen.torch_chunk_gated_delta_rule, 1: qwen.torch_recurrent_gated_delta_rule}
    for dtype, (tokens, function) in product(DTYPES, functions.items()):
        arguments = delta_rule.call(Inputs("cpu", dtype), Step([tokens], spare_slots=0), (16, 32), (128, 128))
        rows = [arguments[name][None] for name in ("query", "key", "value", "log_decay", "beta")]
        options = {"initial_state": arguments["state"].mT.contiguous(), "use_qk_l2norm_in_kernel": True}
        theirs = partial(function, *rows, **options, output_final_state=True)
        entrants: dict[str, Thunk] = {"cpp": on("cpp", "gated_delta_rule", arguments), "transformers": theirs}
        title = f"the delta rule on {tokens} tokens, {dtype_name(dtype)}"
        yield title, in_turn(entrants, rounds=5 if tokens > 1 else 200)


def generate(name: str, tokens: int = 32) -> Iterator[Row]:
    from transformers import AutoModelForCausalLM

    for dtype in DTYPES:
        sdpa, ours = (AutoModelForCausalLM.from_pretrained(name, dtype=dtype, attn_implementation="sdpa") for _ in "ab")
        models: dict[str, Any] = {"apply": opreg.transformers.apply(ours), "sdpa": sdpa}
        prompt = torch.randint(100, 10000, (1, 1000))
        options = {"attention_mask": torch.ones_like(prompt), "min_new_tokens": tokens, "max_new_tokens": tokens}
        entrants: dict[str, Thunk] = {key: partial(each.generate, prompt, **options) for key, each in models.items()}
        yield f"generate {tokens} tokens after 1000, {dtype_name(dtype)}", in_turn(entrants, rounds=3)


def engine(name: str, steps: int = 32, rounds: int = 3) -> Iterator[Row]:
    """The time of a step after the first."""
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
    times: dict[str, list[float]] = {name: [] for name in entrants}
    for _ in range(rounds):
        for entrant, run in entrants.items():
            marks.clear()
            run()
            times[entrant].append((marks[-1] - marks[0]) / steps * 1e3)
    yield (
        "a decode step of the example, 4 prompts of 500",
        {entrant: statistics.median(own) for entrant, own in times.items()},
    )


def main(
    groups: Annotated[list[str] | None, typer.Argument(help="Such as prefill or decode. By default all.")] = None,
    model: Annotated[str, typer.Option(help="For generate and engine.")] = MODEL,
) -> None:
    known: dict[str, Callable[[], Iterator[Row]]] = {
        **{
            rows.__name__: rows
            for rows in (preamble, prefill, decode, formats, prefixes, mixed, steps, table, recurrent)
        },
        "generate": partial(generate, model),
        "engine": partial(engine, model),
    }
    if unknown := set(groups or ()) - set(known):
        raise typer.BadParameter(f"{', '.join(sorted(unknown))}: choose from {', '.join(known)}")
    for group in groups or known:
        record = Record(f"cpu-{group}", "cpu", "ms", note=f"Threads: {torch.get_num_threads()}.")
        for title, times in known[group]():
            (_, ours), *others = times.items()
            record.add(title, {"opreg": ours, **dict(others)}, [name for name, _ in others])
        record.show()


if __name__ == "__main__":
    typer.run(main)
