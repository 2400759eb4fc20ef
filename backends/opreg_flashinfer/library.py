"""Reaching FlashInfer, which is imported by the first call, and what all of its kernels ask of a tensor."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from opreg import Call, kit
from opreg.kit import declines_strides, is_aligned

DTYPES = (torch.float16, torch.bfloat16)
HEAD_SIZES = (64, 128, 256)
INDEX_LIMIT = 2**31  # the kernels compute offsets in 32 bits
MOST_HEADS = 2**16 - 1  # heads lie along a grid's y or z axis
TOKEN_ELEMENTS = 8192  # for kernels that give a token one block: 1024 threads with 8 elements each
LN_2 = math.log(2)  # FlashInfer's lse is in base 2


def unavailable(device: torch.device) -> str | None:
    if not find_spec("flashinfer"):
        return 'FlashInfer is not installed: run `pip install "opreg[flashinfer]"`'
    if absent := kit.missing_device(device):
        return absent
    return None if kit.gpu_of(device).sm >= 80 else "needs an NVIDIA GPU of sm_80 or later"


def flashinfer() -> Any:
    return import_module("flashinfer")


def with_module(name: str) -> Callable[[Call], Any]:
    """A `prepare` that builds one of FlashInfer's fixed modules, and returns the library."""

    def prepare(call: Call) -> Any:
        getattr(getattr(flashinfer(), name), f"get_{name}_module")()
        return flashinfer()

    return prepare


def declines_layout(call: Call, head_size: int, *names: str) -> str | None:
    if head_size not in HEAD_SIZES:
        return f"has kernels for head sizes {', '.join(map(str, HEAD_SIZES))}, not {head_size}"
    return declines_strides(call, *names)


def declines_size(call: Call, *names: str) -> str | None:
    """An expanded tensor counts in full, since its result or its copy is that large."""
    for name in names:
        tensor = call.tensors[name]
        span = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.strides, strict=True))
        if span >= INDEX_LIMIT or tensor.numel() > INDEX_LIMIT:
            return f"has 32-bit offsets, and {name} spans more elements"
    return None


def declines_heads(heads: int) -> str | None:
    return f"takes at most {MOST_HEADS} heads" if heads > MOST_HEADS else None


def aligned_pair(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Both, or copies of both, so that equal strides stay equal."""
    if is_aligned(first) and is_aligned(second):
        return first, second
    return first.clone(memory_format=torch.contiguous_format), second.clone(memory_format=torch.contiguous_format)


@contextmanager
def writing(first: Tensor, second: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Two tensors that a kernel may change in place of these."""
    copies = aligned_pair(first, second)
    yield copies
    if copies[0] is not first:
        first.copy_(copies[0])
        second.copy_(copies[1])


def as_matrix(rows: Tensor) -> Tensor:
    """`[..., D]` as a contiguous, aligned `[rows, D]`: a view where that is possible."""
    return kit.aligned(rows.reshape(-1, rows.shape[-1]).contiguous())
