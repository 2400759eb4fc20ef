"""Our C++ kernels for the CPU. Each variant is built on first use, for this machine's instruction set."""

from typing import Any

import torch

from opreg import Call, registry
from opreg.kit import Extent
from opreg.kit.kernel import Kernel
from opreg_cpp import compiler
from opreg_native import attention, preamble

LONGEST_QUERY = 4  # each query reads the keys anew, so torch's matrix products win on longer ones
LARGEST_HEAD = 2048  # heads are buffered on the stack

registry.add_backend("cpp", rank=40, unavailable=compiler.unavailable, version=compiler.version)


def _load_preamble(call: Call) -> Kernel:
    kernel = compiler.load("preamble.cpp", preamble.defines(call), fuses=False, rechecks=True)
    return lambda *arguments: kernel(*arguments, torch.get_num_threads())


def _declines_preamble(call: Call) -> str | None:
    return _declines_sizes(preamble.defines(call))


def _plan_attention(call: Call) -> attention.Plan:
    kernel = compiler.load("attention.cpp", attention.defines(call), fuses=True, rechecks=False)
    return attention.Plan(kernel, lambda query: [torch.get_num_threads()])


def _declines_attention(call: Call) -> str | None:
    if (extent := Extent.of(call)).longest_query > LONGEST_QUERY:
        return f"decodes up to {LONGEST_QUERY} queries a sequence; torch is faster at a prefill"
    return extent.excess() or _declines_sizes(attention.defines(call))


def _declines_sizes(defines: dict[str, Any]) -> str | None:
    return (
        f"takes heads of up to {LARGEST_HEAD} lanes"
        if max(defines["head_size"], defines["value_size"]) > LARGEST_HEAD
        else None
    )


preamble.register("cpp", "cpu", prepare=_load_preamble, declines=_declines_preamble)
attention.register(
    "cpp",
    "cpu",
    features=["strided", "float8_cache", "value_size"],
    declines=_declines_attention,
    prepare=_plan_attention,
)
