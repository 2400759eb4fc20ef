"""The whole vLLM engine with and without the plug-in, on random weights of a real model's shape.

Two engines share the GPU, each in a process of its own, and take turns.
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

ROUNDS = 2  # one more comes first, and is not counted
SHAPE = {"hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 32768}
MODELS = {
    "llama": SHAPE | {"num_hidden_layers": 32, "intermediate_size": 14336, "vocab_size": 128256},  # Llama 3 8B
    "qwen3": SHAPE | {"num_hidden_layers": 36, "intermediate_size": 12288, "vocab_size": 151936},  # Qwen3 8B
}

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


def compare(options: dict[str, Any], match: str) -> None:
    context, pipes = multiprocessing.get_context("spawn"), []
    for switch in ("1", "0"):
        ours, theirs = context.Pipe()
        context.Process(target=serve, args=(switch, options, theirs)).start()
        theirs.close()
        pipes.append(ours)
    try:
        print("| Workload | opreg, ms | vLLM, ms | Ratio |\n|---|--:|--:|--:|")
        for name, requests in workloads().items():
            if match not in name:
                continue
            rounds = [[_ask(pipe, requests) for pipe in pipes] for _ in range(ROUNDS + 1)]
            assert math.isclose(*(logprob for _, logprob in rounds[0]), abs_tol=0.1), f"the results differ: {rounds[0]}"
            on, off = (statistics.median(seconds for seconds, _ in each) for each in zip(*rounds[1:], strict=True))
            print(f"| {name} | {on * 1e3:.1f} | {off * 1e3:.1f} | {on / off:.3f} |", flush=True)
    finally:
        for pipe in pipes:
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
) -> None:
    with tempfile.TemporaryDirectory() as folder:
        config = transformers.AutoConfig.for_model(model, **MODELS[model])
        config.architectures = [f"{model.capitalize()}ForCausalLM"]
        config.save_pretrained(folder)
        options: dict[str, Any] = {"model": folder, "load_format": "dummy", "skip_tokenizer_init": True}
        options |= {"dtype": "bfloat16", "max_model_len": 20480, "max_num_seqs": 128}
        options |= {"kv_cache_memory_bytes": 15 << 30, "gpu_memory_utilization": 0.1}
        compare(options if compiled else options | {"compilation_config": {"mode": 0}}, match)


if __name__ == "__main__":
    typer.run(main)
