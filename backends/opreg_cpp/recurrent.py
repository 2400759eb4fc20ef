"""`causal_conv1d` and `gated_delta_rule`."""

from collections.abc import Callable

from opreg import Call
from opreg_cpp import compiler, limits
from opreg_cpp.claims import implement
from opreg_native import recurrent
from opreg_native.kv_cache import with_mark

WIDEST = 64  # of the convolution, whose window is on the stack


def declines_conv(call: Call) -> str | None:
    return f"takes a width of up to {WIDEST}" if call.weight.shape[1] > WIDEST else recurrent.declines_count(call.x)


def load_conv(call: Call) -> Callable[..., None]:
    return limits.with_threads(
        compiler.load(recurrent.ConvKernel, "conv.cpp", recurrent.conv_defines(call), fuses=True)
    )


def declines_rule(call: Call) -> str | None:
    sizes = {"head_size": call.key.shape[2], "value_size": call.value.shape[2]}
    return limits.declines_sizes(sizes) or recurrent.declines_count(call.value)


def load_rule(call: Call) -> Callable[..., None]:
    defines = recurrent.rule_defines(call)
    return limits.with_threads(compiler.load(recurrent.RuleKernel, "delta_rule.cpp", defines, fuses=True))


for function, declines, load in (
    (recurrent.causal_conv1d, declines_conv, load_conv),
    (recurrent.gated_delta_rule, declines_rule, load_rule),
):
    name = function.__name__
    implement(name, features=["strided"], declines=declines, prepare=with_mark(name, load), marks_skips=True)(function)
