"""`attention` and `paged_attention`, for decodes."""

from opreg import Call, registry
from opreg.kit import Extent
from opreg_cpp import compiler, limits
from opreg_native.attention import AttentionKernel, attention, declines_scale, defines, paged_attention

LONGEST_QUERY = 4  # each query reads the keys anew, so torch's matrix products win on longer ones


def declines(call: Call) -> str | None:
    if (extent := Extent.of(call)).longest_query > LONGEST_QUERY:
        return f"decodes up to {LONGEST_QUERY} queries a sequence; torch is faster at a prefill"
    return extent.excess() or declines_scale(call) or limits.declines_sizes(defines(call))


def prepare(call: Call) -> AttentionKernel:
    return limits.with_threads(compiler.load(AttentionKernel, "attention.cpp", defines(call), fuses=True))


for function in (attention, paged_attention):
    registry.implement(
        function.__name__,
        backend="cpp",
        devices=["cpu"],
        features=["strided", "float8_cache", "value_size"],
        symbolic=True,
        declines=declines,
        prepare=prepare,
    )(function)
