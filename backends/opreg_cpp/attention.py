"""`attention` and `paged_attention`."""

from typing import Any

import torch
from torch import get_num_threads

from opreg import Call, registry
from opreg.kit import Extent
from opreg_cpp import compiler, limits
from opreg_native import attention as native
from opreg_native.masked_attention import WithMasks, attention, paged_attention

FLOATS = [torch.float32, torch.float16, torch.bfloat16]


def declines(call: Call) -> str | None:
    return Extent.of(call).excess() or native.declines_scale(call) or limits.declines_sizes(native.defines(call))


def prepare(call: Call) -> WithMasks:
    kernel: Any = compiler.load(native.AttentionKernel, "attention/attention.cpp", native.defines(call), fuses=True)
    return lambda *masks: lambda *arguments: kernel(*arguments, get_num_threads(), None, *masks)


for function, dtypes in ((attention, FLOATS), (paged_attention, [*FLOATS, native.FLOAT8_QUERY])):
    registry.implement(
        function.__name__,
        backend="cpp",
        devices=["cpu"],
        dtypes=dtypes,
        features=["strided", "float8_cache", "value_size"],
        symbolic=True,
        declines=declines,
        prepare=prepare,
    )(function)
