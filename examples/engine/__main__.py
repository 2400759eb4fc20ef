"""The command line."""

import math
import sys
import time
from enum import StrEnum
from pathlib import Path
from typing import Annotated, cast

import torch
import transformers
import typer
from rich.console import Console
from rich.progress import Progress

from opreg import OpregError, registry
from opreg.kit import KvFormat

from . import Engine, Request, load, model_of
from .prompts import encode, encode_with_image
from .runner import BLOCK_SIZE


class Dtype(StrEnum):
    float32 = "float32"
    float16 = "float16"
    bfloat16 = "bfloat16"


def serve(engine: Engine, requests: list[Request], title: str) -> float:
    """Answer the requests, with a progress bar on a terminal. Returns the seconds that it took."""
    for request in requests:
        engine.add(request)
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(title, total=sum(request.max_length for request in requests))
        start = time.perf_counter()
        while engine.step():
            rate = sum(len(request.answer) for request in requests) / (time.perf_counter() - start)
            done = sum(request.max_length if request.is_done else request.cached for request in requests)
            bar.update(task, completed=done, description=f"{title}, {rate:.0f} tokens/s")
        return time.perf_counter() - start


def main(
    model: Annotated[str, typer.Option(help="A name on the Hugging Face Hub, or a folder.")] = (
        "HuggingFaceTB/SmolLM2-135M-Instruct"
    ),
    prompt: Annotated[list[str] | None, typer.Option(help="Repeat it for a batch.")] = None,
    image: Annotated[Path | None, typer.Option(exists=True, help="For Qwen2-VL: what the prompts are about.")] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1)] = 64,
    samples: Annotated[int, typer.Option(min=1, max=4096, help="Answers to each prompt, which share its keys.")] = 1,
    temperature: Annotated[
        float | None, typer.Option(min=0, help="By default 0, which is greedy, and 0.8 for several samples.")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1, help="Of the samples.")] = 0,
    dtype: Annotated[Dtype, typer.Option(case_sensitive=False)] = Dtype.float32,
    device: Annotated[str, typer.Option()] = "cuda" if torch.cuda.is_available() else "cpu",
    graphs: Annotated[bool, typer.Option(help="On a GPU, decode from CUDA graphs.")] = True,
    blocks: Annotated[int | None, typer.Option(min=1, max=2**31, help="Of 16 tokens. By default, enough.")] = None,
    float8: Annotated[bool, typer.Option(help="Keep the cache in float8.")] = False,
    kv_format: Annotated[str | None, typer.Option(help="For a smaller cache: int8, k8v4 or int4.")] = None,
    speculate: Annotated[int, typer.Option(min=0, help="Guess up to this many tokens ahead, by prompt lookup.")] = 0,
) -> None:
    """Answer each prompt; then print the backends that ran, and the speed."""
    if float8 and kv_format:
        sys.exit("error: give --float8 or --kv-format, not both")
    texts = prompt or ["What is the capital of France?", "In two sentences, why is the sky blue?"]
    transformers.logging.set_verbosity_error()
    try:
        registry.get("paged_attention", device=device, dtype=dtype)  # fails now, not after a download
        source = load(model, getattr(torch, dtype)).to(device)
        tokenizer = transformers.AutoTokenizer.from_pretrained(model, trust_remote_code=False)
        ours = model_of(source)
        prompts = [
            encode_with_image(ours, tokenizer, text, image) if image else (encode(tokenizer, text), None)
            for text in texts
        ]
    except Exception as error:  # a damaged or foreign checkpoint can raise anything
        sys.exit(f"error: cannot run {model}: {' '.join(str(error).split())}")
    end = source.generation_config.eos_token_id
    stop = end if isinstance(end, list) else [end]
    del source  # ours has its own, fused copy of most weights

    if temperature is None:
        temperature = 0.8 if samples > 1 else 0
    sampled = [each for each in prompts for _ in range(samples)]
    requests = [Request(tokens, max_new_tokens, stop, images, temperature) for tokens, images in sampled]
    warm_up = [Request(tokens, min(2, max_new_tokens), stop, images, temperature) for tokens, images in sampled]
    shared = sum((min(len(tokens), ours.max_length) - 1) // BLOCK_SIZE for tokens, _ in prompts)
    unshared = sum(math.ceil(min(request.max_length, ours.max_length) / BLOCK_SIZE) for request in requests)
    try:
        engine = Engine(
            ours,
            blocks or unshared - shared * (samples - 1) * (not ours.has_states),
            max_batch=min(len(requests), 64),
            speculate=speculate,
            cache_dtype=torch.float8_e4m3fn if float8 else None,
            kv_format=cast(KvFormat | None, kv_format and kv_format.lower()),
            graphs=graphs,
        )
        serve(engine, warm_up, "Building kernels")
        engine.pool.forget_prefixes()  # or the timed run would skip its prefills
        engine.scheduler.counts.clear()
        torch.manual_seed(seed)
        seconds = serve(engine, requests, "Generating")
    except (OpregError, ValueError, RuntimeError) as error:  # the last if the cache does not fit
        sys.exit(f"error: {error}")

    for number, request in enumerate(requests):
        print(f"> {texts[number // samples]}\n{tokenizer.decode(request.answer, skip_special_tokens=True)}\n")
    for served in registry.report():
        print(f"{served.op}: {served.backend} ({served.device}, {served.dtype})")
    for event, times in (+engine.scheduler.counts).items():
        print(f"{event}: {times}")
    count = sum(len(request.answer) for request in requests)
    print(f"{count} tokens in {seconds:.2f} s: {count / seconds:.1f} tokens/s")


if __name__ == "__main__":
    typer.run(main)
