"""A prefill and `generate` in transformers, on opreg and on each backend of its `sdpa`. The entrants take turns."""

import copy
import statistics
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import product
from pathlib import Path
from typing import Annotated, Any

import torch
import transformers
import typer
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import opreg.transformers
from benchmarks.eager import DEVICE
from benchmarks.record import Record

ROUNDS, NEW_TOKENS = 3, 32  # one more round comes first, and is not counted
LLAMA_3_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
SHAPES = {"llama": LLAMA_3_8B, "qwen3_5_text": {}}  # transformers' default for the second is Qwen3.5 9B
BACKENDS = ("FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION") if DEVICE.type == "cuda" else ()

Entrant = tuple[Any, Callable[[], AbstractContextManager[Any]]]  # a model, and what it runs under


def prompts(batch: int, length: int, is_padded: bool) -> dict[str, Tensor]:
    """Padded ones have from all to half of the length, and their padding on the left."""
    padding = torch.linspace(0, length // 2 if is_padded else 0, batch)
    mask = (torch.arange(length) >= padding[:, None]).long()
    return {"input_ids": torch.randint(100, 10000, mask.shape).to(DEVICE), "attention_mask": mask.to(DEVICE)}


def prefill(model: Any, inputs: dict[str, Tensor]) -> Tensor:
    logits: Tensor = model(**inputs, logits_to_keep=1).logits
    return logits.float()


def generate(model: Any, inputs: dict[str, Tensor]) -> None:
    model.generate(**inputs, min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS, do_sample=False, pad_token_id=0)


def times(entrants: dict[str, Entrant], work: Callable[..., Any], rounds: list[dict[str, Tensor]]) -> dict[str, float]:
    """Median milliseconds. A backend of SDPA that cannot serve the work is left out."""
    wait, samples = torch.get_device_module(DEVICE).synchronize, {name: list[float]() for name in entrants}
    for inputs in rounds:
        for name in list(samples):
            model, context = entrants[name]
            wait()
            start = time.perf_counter()
            try:
                with context():
                    work(model, inputs)
            except RuntimeError:
                if name not in BACKENDS:
                    raise
                del samples[name]
                continue
            wait()
            samples[name].append((time.perf_counter() - start) * 1e3)
    return {name: statistics.median(values[1:]) for name, values in samples.items()}


@torch.inference_mode()
def main(
    model: Annotated[
        str, typer.Option(help=f"A checkpoint; or one of {', '.join(SHAPES)}, for 8 random layers.")
    ] = "llama",
    batch: Annotated[int, typer.Option(help="The number of prompts.")] = 4,
    length: Annotated[int, typer.Option(help="Of the prompts.")] = 2048,
) -> None:
    kind, dtype = transformers.AutoModelForCausalLM, torch.bfloat16 if DEVICE.type == "cuda" else torch.float32
    with DEVICE:
        load: Any = partial(kind.from_pretrained, model)
        if model in SHAPES:
            load = partial(
                kind.from_config, transformers.AutoConfig.for_model(model, num_hidden_layers=8, **SHAPES[model])
            )
        theirs = load(dtype=dtype, attn_implementation="sdpa").eval()
    ours = opreg.transformers.apply(copy.deepcopy(theirs))
    entrants: dict[str, Entrant] = {"opreg": (ours, nullcontext), "its own choice": (theirs, nullcontext)}
    entrants |= {name: (theirs, partial(sdpa_kernel, getattr(SDPBackend, name))) for name in BACKENDS}

    actual, expected = map(partial(prefill, inputs=prompts(batch, length, is_padded=True)), (ours, theirs))
    record = Record(f"generate-{Path(model).name}", DEVICE, "ms")
    print(f"the last logits differ by {(actual - expected).norm() / expected.norm():.1e}\n")
    unseen = iter(range(length + 1, 2 * length + 100))
    for work, is_padded, is_new in product((prefill, generate), (False, True)[:batch], (False, True)):
        found = times(
            entrants, work, [prompts(batch, next(unseen) if is_new else length, is_padded) for _ in range(ROUNDS + 1)]
        )
        row = f"{work.__name__}, {'padded' if is_padded else 'unpadded'}, {'new' if is_new else 'seen'} lengths"
        record.add(row, found, [name for name in found if name != "opreg"], kind=work.__name__)
    record.show()


if __name__ == "__main__":
    typer.run(main)
