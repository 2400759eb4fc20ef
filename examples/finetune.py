"""A short fine-tune, twice from the same weights: on transformers' eager attention, and on opreg."""

import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import torch
import transformers
import typer
from torch import Tensor

import opreg.transformers

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
BATCH = 2
# With a soft cap and a sliding window, which SDPA cannot both express. Its tokens are bytes.
SMALL_GEMMA = {"vocab_size": 256, "hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 4}
SMALL_GEMMA |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 128, "sliding_window": 128}


def train(model: Any, batches: Tensor, rate: float) -> Iterator[float]:
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=rate)
    for tokens in batches.to(DEVICE):
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=DEVICE.type == "cuda"):
            loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


def main(
    text: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="What to learn.")] = Path(__file__),
    model: Annotated[str | None, typer.Option(help="A checkpoint. The default is a small random Gemma-2.")] = None,
    steps: Annotated[int, typer.Option(min=1)] = 20,
    length: Annotated[int, typer.Option(min=2, help="Tokens in each sequence.")] = 256,
    rate: Annotated[float, typer.Option(help="The learning rate.")] = 1e-4,
) -> None:
    torch.manual_seed(0)
    kind, options = transformers.AutoModelForCausalLM, {"attn_implementation": "eager", "dtype": torch.float32}
    if model:
        eager = kind.from_pretrained(model, **options)
        tokens = transformers.AutoTokenizer.from_pretrained(model).encode(text.read_text("utf-8", errors="replace"))
    else:
        eager = kind.from_config(transformers.AutoConfig.for_model("gemma2", **SMALL_GEMMA), **options)
        tokens = list(text.read_bytes())
    if len(tokens) < length:
        raise typer.BadParameter(f"{text} has {len(tokens)} tokens, fewer than --length")
    windows = torch.tensor(tokens).unfold(0, length, 1)
    batches = windows[torch.randint(len(windows), (steps, BATCH))]

    ours = opreg.transformers.apply(copy.deepcopy(eager.to(DEVICE)))
    print("step   eager   opreg")
    for step, losses in enumerate(zip(train(eager, batches, rate), train(ours, batches, rate), strict=True), 1):
        print(f"{step:4}", *(f"{loss:7.4f}" for loss in losses), flush=True)
    print(opreg.registry.report())


if __name__ == "__main__":
    typer.run(main)
