"""What each cache format costs a real model's logits, through the example engine and this machine's kernels.

The text is Python's own manual. With the JSON of the suite `formats`, it also plots quality against speed.
"""

import json
from pathlib import Path
from pydoc_data.topics import topics
from statistics import geometric_mean
from typing import Annotated, Any

import torch
import transformers
import typer
from torch import Tensor

import opreg
from benchmarks import report
from benchmarks.cpu import MODEL
from benchmarks.formats import LONG_DECODE
from examples.engine import load, model_of
from examples.engine.layers import Step
from examples.engine.models import Llama
from examples.engine.runner import BLOCK_SIZE
from opreg.kit import KvFormat
from opreg_reference.formats import FORMATS

TOPICS, TOKENS = ("types", "formatstrings"), 1024  # of each


@torch.inference_mode()
def logprobs(model: Llama, tokens: Tensor, dtype: torch.dtype, kv_format: KvFormat | None = None) -> Tensor:
    """After each token of `[texts, length]`. Every key and value, a token's own too, is read from the cache."""
    texts, length = tokens.shape
    blocks = torch.arange(texts * -(-length // BLOCK_SIZE)).view(texts, -1)
    batch = opreg.PagedBatch.from_lists(blocks.tolist(), [length] * texts, [length] * texts, device=model.device)
    step = Step(batch, *batch.locate(tokens.numel(), BLOCK_SIZE), kv_format)
    caches = model.empty_caches(blocks.numel(), BLOCK_SIZE, dtype, kv_format)
    return model(model.embed(tokens.flatten()), step, caches, slice(None)).float().log_softmax(-1)


def losses(model: Llama, tokens: Tensor) -> dict[str, tuple[float, float]]:
    """For each cache: the mean KL divergence from an exact one's predictions, and the share of equal top tokens."""
    dtype = model.embedding.dtype
    exact, found = logprobs(model, tokens, dtype), {}
    caches: dict[str, tuple[Any, ...]] = {"float8": (torch.float8_e4m3fn,), **{name: (dtype, name) for name in FORMATS}}
    for name, cache in caches.items():
        own = logprobs(model, tokens, *cache)
        agree = own.argmax(-1) == exact.argmax(-1)
        found[name] = float((exact.exp() * (exact - own)).sum(-1).mean()), float(agree.float().mean())
    return found


def plot(found: dict[str, tuple[float, float]], speeds: dict[str, Any], model: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.subplots()
    for name, (divergence, _) in found.items():
        rows = [row for row in speeds["results"] if row["kind"] == f"{name} {LONG_DECODE}"]
        ratio = geometric_mean(value for row in rows if (value := report.ratio(row, report.DEFAULT)))
        axes.plot(ratio, divergence, "o", color="tab:gray" if name == "float8" else "tab:blue")
        axes.annotate(name, (ratio, divergence), xytext=(7, -3), textcoords="offset points")
    axes.set(xlim=(0, 1), yscale="log", ylabel=f"KL divergence, {model.rpartition('/')[2]}")
    axes.set(xlabel=f"Time of a long decode over FA3's on bfloat16, {speeds['card']}")
    axes.grid(alpha=0.3)
    figure.savefig(path, dpi=110)


def main(
    model: Annotated[str, typer.Option(help="One that the example engine runs.")] = MODEL,
    device: Annotated[str, typer.Option()] = "cuda" if torch.cuda.is_available() else "cpu",
    speeds: Annotated[Path | None, typer.Option(exists=True, help="The JSON of the suite `formats`.")] = None,
    output: Annotated[Path, typer.Option(help="For the plot.")] = Path("formats.png"),
) -> None:
    ours = model_of(load(model, torch.float32 if device == "cpu" else torch.float16).to(device))
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokens = tokenizer([topics[topic] for topic in TOPICS], truncation=True, max_length=TOKENS).input_ids
    found = losses(ours, torch.tensor(tokens, device=device))
    print("| Cache | KL divergence | Same top token |\n|---|--:|--:|")
    for name, (divergence, agreement) in found.items():
        print(f"| {name} | {divergence:.4f} | {agreement:.1%} |")
    if speeds:
        plot(found, json.loads(speeds.read_text(encoding="utf-8")), model, output)


if __name__ == "__main__":
    typer.run(main)
