"""`attention` and `paged_attention`."""

from typing import Any

import torch
from torch import Tensor, get_num_threads

from opreg import Call
from opreg.kit import Extent
from opreg_cpp import compiler, limits
from opreg_cpp.claims import implement
from opreg_native import attention as native
from opreg_native.attention import WithMasks, attention, paged_attention

FLOATS = [torch.float32, torch.float16, torch.bfloat16]


def declines(call: Call) -> str | None:
    return Extent.of(call).excess() or native.declines_scale(call) or limits.declines_sizes(native.defines(call))


def prepare(call: Call) -> WithMasks:
    defines = native.defines(call)
    is_float8 = defines.pop("query_dtype") == native.FLOAT8_QUERY
    kernel: Any = compiler.load(native.AttentionKernel, "attention/attention.cpp", defines, fuses=True)

    def widening(query: Tensor, key: Tensor, value: Tensor, out: Tensor, *rest: Any) -> None:  # which is exact
        kernel(query.to(out.dtype, memory_format=torch.contiguous_format), key, value, out, *rest)

    run: Any = widening if is_float8 else kernel
    return lambda *masks: lambda *arguments: run(*arguments, get_num_threads(), None, *masks)


for function, dtypes in ((attention, FLOATS), (paged_attention, [*FLOATS, native.FLOAT8_QUERY])):
    implement(
        function.__name__,
        dtypes=dtypes,
        features=["strided", "float8_cache", "value_size"],
        graph_safe=False,
        same_bits=False,
        declines=declines,
        prepare=prepare,
    )(function)
