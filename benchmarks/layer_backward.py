"""The forward plus backward pass of the norms and of SwiGLU, through autograd, against Liger's."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

import opreg
import opreg_reference
from benchmarks import report
from benchmarks.record import Record
from benchmarks.rows import DEVICE, LLAMA
from opreg import Tolerance
from opreg.core.call import as_tuple
from opreg.runtime.dispatch.comparison import largest_error
from opreg.tuning.timing import device_time, sets_needed

TOKENS = (2048, 16384)
TOLERANCE = Tolerance(rtol=2**-5)  # Liger rounds between its steps


@dataclass(frozen=True)
class Row:
    op: str
    size: int
    tokens: int

    def make(self) -> tuple[list[Tensor], list[Tensor]]:
        """The inputs, and the results' gradients."""
        rows, weight = partial(LLAMA.normal, self.tokens, self.size), LLAMA.normal(self.size)
        if self.op == "act_and_mul":
            return [LLAMA.normal(self.tokens, 2 * self.size)], [rows()]
        count = 1 + (self.op == "add_rms_norm")
        return [*(rows() for _ in range(count)), weight], [rows() for _ in range(count)]


ROWS = [
    Row(op, size, tokens)
    for op, sizes in (("rms_norm", (2304, 4096)), ("add_rms_norm", (2304, 4096)), ("act_and_mul", (9216, 14336)))
    for size in sizes
    for tokens in TOKENS
]


def liger(op: str) -> Callable[..., Any]:
    """With its defaults, under which some gradients overwrite an input."""
    module, name, options = {
        "rms_norm": ("rms_norm", "LigerRMSNormFunction", [1e-6]),
        "add_rms_norm": ("fused_add_rms_norm", "LigerFusedAddRMSNormFunction", [1e-6]),
        "act_and_mul": ("swiglu", "LigerFusedGateUpSiLUMulFunction", []),
    }[op]
    function = getattr(import_module(f"liger_kernel.ops.{module}"), name)
    return lambda *inputs: function.apply(*inputs, *options)


def gradients_of(function: Callable[..., Any], inputs: list[Tensor], gradients: list[Tensor]) -> tuple[Tensor, ...]:
    leaves = [x.detach().requires_grad_() for x in inputs]
    return torch.autograd.grad(as_tuple(function(*leaves)), leaves, gradients)


def measure(row: Row) -> list[dict[str, Any]]:
    """Microseconds: on the GPU alone, and then on the wall clock."""
    moved_bytes = 2 * sum(x.nbytes for tensors in row.make() for x in tensors)
    sets = [row.make() for _ in range(sets_needed(moved_bytes))]
    expected = gradients_of(getattr(opreg_reference, row.op), *sets[0])
    entrants = {"opreg": getattr(opreg, row.op), "Liger": liger(row.op)}
    faults = {}
    for name, function in list(entrants.items()):
        found = gradients_of(function, *([x.clone() for x in tensors] for tensors in sets[0]))
        try:
            for actual, wanted in zip(found, expected, strict=True):
                largest_error(row.op, actual, wanted, TOLERANCE)
        except opreg.ParityError as error:  # a wrong kernel gets no time
            faults[name] = str(error)
            del entrants[name]
    loops = {name: [partial(gradients_of, function, *each) for each in sets] * 2 for name, function in entrants.items()}
    facts = {"row": f"{row.op} {row.size} T={row.tokens}", "bytes": moved_bytes, "peers": ["Liger"], "faults": faults}
    return [
        facts
        | {"row": f"{facts['row']}, {kind}", "kind": kind}
        | {"times": {name: device_time(calls, DEVICE, capture=capture).median for name, calls in loops.items()}}
        for kind, capture in (("CUDA graph", True), ("wall clock", False))
    ]


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs a GPU")
    record = Record("layer_backward", DEVICE)
    for row in ROWS:
        for result in measure(row):
            record.append(result)
    record.show()
    sys.exit(report.has_own_fault(record.results))


if __name__ == "__main__":
    main()
