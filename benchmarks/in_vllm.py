"""The whole vLLM engine with and without the plug-in, on random weights of a real model's shape.

The engines share the GPU, each in a process of its own, and take turns.
"""

import math
import multiprocessing
import os
import random
import statistics
import tempfile
import time
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection
from typing import Annotated, Any

import transformers
import typer

from benchmarks.record import Record
from opreg.core.errors import unknown

ROUNDS = 2  # one more comes first, and is not counted
SHAPE = {"hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 32768}
MODELS = {
    "llama": SHAPE | {"num_hidden_layers": 32, "intermediate_size": 14336, "vocab_size": 128256},  # Llama 3 8B
    "qwen3": SHAPE | {"num_hidden_layers": 36, "intermediate_size": 12288, "vocab_size": 151936},  # Qwen3 8B
    "qwen3_5_text": {"num_hidden_layers": 32},  # Qwen3.5 9B, which is transformers' default
}
# Each `--kv-cache-dtype`, with its share of bfloat16's bytes, so that all engines hold as many tokens.
CACHES = {"auto": 1.0, "fp8": 0.5, "int8_per_token_head": 0.52, "k8v4": 0.4, "int4_per_token_head": 0.27}
CACHE_BYTES = 426 << 20  # of each layer
LOGPROB_TOLERANCE = 0.1

Requests = list[tuple[list[int], int]]  # each prompt, and the length of its answer


def workloads() -> dict[str, Requests]:
    dice = random.Random(0)

    def size(least: int, most: int) -> int:
        return round(math.exp(dice.uniform(math.log(least), math.log(most))))

    def text(length: int) -> list[int]:
        return dice.choices(range(100, 10000), k=length)

    system = text(16384)
    return {
        "one user: 64 tokens after 512": [(text(512), 64)],
        "one user: 64 tokens after 8192": [(text(8192), 64)],
        "chat: 64 requests, 16 to 256 tokens after 32 to 4096": [
            (text(size(32, 4096)), size(16, 256)) for _ in range(64)
        ],
        "rollouts: 8 prompts of 4096, 16 samples of 192 each": [
            (prompt, 192) for prompt in map(text, [4096] * 8) for _ in range(16)
        ],
        "agents: 32 requests on a prefix of 16384, 128 tokens each": [
            (system + text(size(64, 1024)), 128) for _ in range(32)
        ],
        "long: 6 requests, 256 tokens after 16384": [(text(16384), 256) for _ in range(6)],
    }


def serve(switch: str, options: dict[str, Any], pipe: Connection) -> None:
    """Answers each workload with its seconds, and the first request's first logprob."""
    os.environ["VLLM_USE_OPREG"] = switch
    vllm = import_module("vllm")
    engine = vllm.LLM(**options)
    while requests := pipe.recv():
        engine.reset_prefix_cache()
        prompts = [{"prompt_token_ids": prompt} for prompt, _ in requests]
        greedy = {"temperature": 0, "ignore_eos": True, "detokenize": False}
        sampling = [vllm.SamplingParams(max_tokens=count, **greedy) for _, count in requests]
        start = time.perf_counter()
        results = engine.generate(prompts, sampling, use_tqdm=False)
        seconds = time.perf_counter() - start
        assert [len(each.outputs[0].token_ids) for each in results] == [count for _, count in requests]
        check = engine.generate(prompts[0], vllm.SamplingParams(max_tokens=1, logprobs=0, **greedy), use_tqdm=False)
        pipe.send((seconds, check[0].outputs[0].cumulative_logprob))
    engine.llm_engine.engine_core.shutdown()  # or this process would wait for that one for ever


def compare(
    options: dict[str, Any], cache_bytes: int, ours: list[str], theirs: list[str], match: str, record: Record
) -> None:
    """The ratios are over the fastest of `theirs`."""
    context, pipes = multiprocessing.get_context("spawn"), {}
    for name, switch, caches in (("vLLM", "0", theirs), ("opreg", "1", ours)):
        for cache in caches:
            pipes[f"{name}, {cache}".removesuffix(", auto")], its_end = context.Pipe()
            storage = {"kv_cache_dtype": cache, "kv_cache_memory_bytes": int(cache_bytes * CACHES[cache])}
            context.Process(target=serve, args=(switch, options | storage, its_end)).start()
            its_end.close()
    try:
        peers = [engine for engine in pipes if engine.startswith("vLLM")]
        for name, requests in workloads().items():
            if match not in name:
                continue
            rounds = [[_ask(pipe, requests) for pipe in pipes.values()] for _ in range(ROUNDS + 1)]
            logprobs = [logprob for _, logprob in rounds[0]]
            assert max(logprobs) - min(logprobs) < LOGPROB_TOLERANCE, f"the results differ: {logprobs}"
            times = [statistics.median(seconds for seconds, _ in each) for each in zip(*rounds[1:], strict=True)]
            milliseconds = {engine: seconds * 1e3 for engine, seconds in zip(pipes, times, strict=True)}
            record.add(name, milliseconds, peers, kind=name.partition(":")[0])
        record.show()
    finally:
        for pipe in pipes.values():
            with suppress(OSError):  # that engine has died
                pipe.send(None)


def _ask(pipe: Connection, requests: Requests) -> tuple[float, float]:
    pipe.send(requests)
    answer: tuple[float, float] = pipe.recv()
    return answer


def main(
    model: Annotated[str, typer.Option(help=f"One of {', '.join(MODELS)}.")] = "qwen3",
    compiled: Annotated[bool, typer.Option(help="As by default. Without it, vLLM only captures CUDA graphs.")] = True,
    match: Annotated[str, typer.Option(help="Only the workloads whose names hold this.")] = "",
    ours: Annotated[list[str] | None, typer.Option(help=f"A cache for the plug-in: {', '.join(CACHES)}.")] = None,
    theirs: Annotated[list[str] | None, typer.Option(help="The same for vLLM alone. Both may be repeated.")] = None,
    layers: Annotated[int | None, typer.Option(min=1, help="Fewer than the model's, so that more engines fit.")] = None,
) -> None:
    if strangers := {*(ours or ()), *(theirs or ())} - set(CACHES):
        raise typer.BadParameter(unknown("cache", strangers.pop(), CACHES))
    with tempfile.TemporaryDirectory() as folder:
        shape = MODELS[model] | ({"num_hidden_layers": layers} if layers else {})
        config = transformers.AutoConfig.for_model(model, **shape)
        config.architectures = [f"{model.removesuffix('_text').capitalize()}ForCausalLM"]
        config.save_pretrained(folder)
        options: dict[str, Any] = {"model": folder, "load_format": "dummy", "skip_tokenizer_init": True}
        options |= {"dtype": "bfloat16", "max_model_len": 20480, "max_num_seqs": 128}
        options |= {"gpu_memory_utilization": 0.1} | ({} if compiled else {"compilation_config": {"mode": 0}})
        record = Record(f"in_vllm-{model}{'-caches' if ours or theirs else ''}", "cuda", "ms")
        cache_bytes = CACHE_BYTES * shape["num_hidden_layers"]
        compare(options, cache_bytes, ours or ["auto"], theirs or ["auto"], match, record)


if __name__ == "__main__":
    typer.run(main)
