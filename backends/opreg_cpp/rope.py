"""`rope` and `mrope`."""

from functools import partial

from opreg import registry
from opreg_cpp import preamble
from opreg_native.rope import RopeKernel, mrope, rope

for function in (rope, mrope):
    registry.implement(
        function.__name__,
        backend="cpp",
        devices=["cpu"],
        features=["strided"],
        graph_safe=True,
        same_bits=True,
        symbolic=True,
        declines=preamble.declines,
        prepare=partial(preamble.load, RopeKernel),
    )(function)
