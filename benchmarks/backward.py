"""Attention's forward plus backward pass, against SDPA's cuDNN and FlashAttention kernels and compiled FlexAttention.

Everyone's gradients are checked against the reference's, then timed on the wall clock in a loop, as training runs.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any

import torch
import typer
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

import opreg
import opreg_reference
from benchmarks import report
from benchmarks.record import Record
from benchmarks.rows import GEMMA_9B, GEMMA_27B, LLAMA, Model
from opreg import ParityError, Tolerance
from opreg.runtime.dispatch.comparison import largest_error
from opreg.tuning.timing import device_time, sets_needed

LOOP = 4  # the fewest calls between two synchronisations
TOLERANCE = Tolerance(rtol=2**-5, atol=2**-7)  # the operator's, in bfloat16
NORM_TOLERANCE = 2**-6  # of a whole gradient, since most elements of a long sequence's lie under `atol`


@dataclass(frozen=True)
class Row:
    """A batch of causal sequences."""

    name: str
    model: Model
    sequences: int
    tokens: int  # of each
    window: int | None = None
    has_sinks: bool = False

    def __str__(self) -> str:
        return f"{self.name} {self.sequences}x{self.tokens}"

    @property
    def is_plain(self) -> bool:
        """SDPA takes these rows, and FlexAttention the others."""
        return not (self.model.soft_cap or self.window or self.has_sinks)

    @property
    def options(self) -> dict[str, Any]:
        return {"causal": True, "soft_cap": self.model.soft_cap, "window": self.window}

    def make(self, device: torch.device) -> list[Tensor]:
        """The output's gradient, then query, key, value and any sinks."""
        model = self.model
        heads = [model.query_heads] * 2 + [model.kv_heads] * 2
        shapes = [(self.sequences, self.tokens, count, model.head_size) for count in heads]
        sinks = [torch.randn(model.query_heads, device=device)] if self.has_sinks else []
        return [torch.randn(shape, dtype=model.dtype, device=device) for shape in shapes] + sinks


Gradients = Callable[..., tuple[Tensor | None, ...]]  # takes what `Row.make` returns
Entrant = Callable[[Row, torch.device], Gradients | None]

LENGTHS = ((16, 1024), (4, 4096), (1, 16384))
GPT_OSS = Model(64, 8, 64)
ROWS = [
    *(Row("llama8b", LLAMA, *lengths) for lengths in ((1, 1024), (2, 4096), (3, 3001), *LENGTHS)),
    *(Row("llama1b", replace(LLAMA, head_size=64), *lengths) for lengths in LENGTHS),
    Row("one KV head", replace(LLAMA, kv_heads=1), 1, 4096),
    Row("gemma27b", GEMMA_27B, 2, 4096),
    Row("gemma9b", GEMMA_9B, 2, 4096),
    Row("gemma27b window 4096", GEMMA_27B, 1, 8192, window=4096),
    Row("llama8b window 4096", LLAMA, 1, 16384, window=4096),
    Row("gpt-oss", GPT_OSS, 2, 4096, has_sinks=True),
    Row("gpt-oss window 128", GPT_OSS, 2, 4096, window=128, has_sinks=True),
]


def by_autograd(attend: Callable[..., Tensor], grad_output: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
    leaves = [x.detach().requires_grad_() for x in inputs]
    return torch.autograd.grad(attend(*leaves), leaves, grad_output)


def ours(row: Row, device: torch.device) -> Gradients:
    def attend(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None = None) -> Any:
        return opreg.attention(query, key, value, sinks=sinks, **row.options)

    return partial(by_autograd, attend)


def reference(row: Row, grad_output: Tensor, query: Tensor, key: Tensor, value: Tensor, sinks: Any = None) -> Any:
    options = row.options | {"sinks": sinks}
    output, lse = opreg_reference.attention(query, key, value, return_lse=True, **options)
    return opreg_reference.attention_backward(query, key, value, output, lse, grad_output, **options)


def sdpa(kernel: SDPBackend, row: Row, device: torch.device) -> Gradients | None:
    def attend(*inputs: Tensor) -> Tensor:
        query, key, value = (x.transpose(1, 2) for x in inputs)
        with sdpa_kernel(kernel):
            output = torch.nn.functional.scaled_dot_product_attention(
                query, key, value, is_causal=True, enable_gqa=True
            )
        return output.transpose(1, 2)

    return partial(by_autograd, attend) if row.is_plain else None


def flex(row: Row, device: torch.device) -> Gradients | None:
    cap, window = row.model.soft_cap, row.window
    if row.is_plain:
        return None

    def sees(sequence: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return key <= query if window is None else (key <= query) & (query - key < window)

    def attend(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None = None) -> Tensor:
        query, key, value = (x.transpose(1, 2) for x in (query, key, value))
        capped = (lambda score, *_: cap * torch.tanh(score / cap)) if cap else None
        output, extra = flex_attention(
            query, key, value, capped, mask, enable_gqa=True, return_aux=AuxRequest(lse=True)
        )
        if sinks is not None and extra.lse is not None:
            output = (output * torch.sigmoid(extra.lse - sinks[:, None])[..., None]).to(output.dtype)
        return output.transpose(1, 2)

    mask = create_block_mask(sees, None, None, row.tokens, row.tokens, device)
    torch.compiler.reset()  # or the later rows would exceed the limit of recompilations
    return partial(by_autograd, torch.compile(attend, fullgraph=True, dynamic=False))


OURS: dict[str, Entrant] = {"opreg": ours}
PEERS: dict[str, Entrant] = {
    "cuDNN": partial(sdpa, SDPBackend.CUDNN_ATTENTION),
    "FlashAttention": partial(sdpa, SDPBackend.FLASH_ATTENTION),
    "FlexAttention": flex,
}


def check(gradients: tuple[Tensor | None, ...], expected: tuple[Tensor | None, ...]) -> None:
    for number, name in enumerate(("grad_query", "grad_key", "grad_value", "grad_sinks")):
        if (wanted := expected[number]) is None:
            continue
        if (actual := gradients[number]) is None:
            raise ParityError(f"{name} is missing")
        largest_error(name, actual, wanted, TOLERANCE)
        if (error := (actual.float() - wanted.float()).norm() / wanted.float().norm()) > NORM_TOLERANCE:
            raise ParityError(f"{name} is off by {error:.2g} of its norm")


def measure(row: Row, entrants: dict[str, Entrant], device: torch.device) -> dict[str, Any]:
    """Times in microseconds."""
    torch.manual_seed(0)
    first = row.make(device)
    moved_bytes = 2 * sum(x.nbytes for x in first)  # each has a result of its size
    sets = [first, *(row.make(device) for _ in range(sets_needed(moved_bytes) - 1))]
    expected = reference(row, *first)
    loops, faults = {}, {}
    for name, entrant in entrants.items():
        try:
            if gradients := entrant(row, device):
                check(gradients(*first), expected)
                loops[name] = [partial(gradients, *sets[turn % len(sets)]) for turn in range(max(LOOP, len(sets)))]
        except Exception as error:  # a wrong or crashing kernel gets no time
            faults[name] = f"{type(error).__name__}: {str(error)[:300]}"
            print(f"{row}: {name}: {faults[name]}", file=sys.stderr)
    times = dict.fromkeys(loops, 0.0)
    for name in [*loops, *reversed(loops)]:  # in both orders, as the card heats
        times[name] += device_time(loops[name], device, capture=False).median / 2
    return {"row": str(row), "bytes": moved_bytes, "times": times, "peers": list(PEERS), "faults": faults}


def main(match: Annotated[str, typer.Option(help="Only the rows whose names hold this.")] = "") -> None:
    """Print the times in microseconds. Exits with 1 if our result is wrong; a peer's fault is shown in its row."""
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs a GPU")
    device = torch.device("cuda")
    record = Record("backward", device)
    for row in ROWS:
        if match in str(row):
            record.append(measure(row, OURS | PEERS, device))
    record.show()
    sys.exit(report.has_own_fault(record.results))


if __name__ == "__main__":
    typer.run(main)
