"""`rope` and `mrope`."""

from functools import partial

from opreg import registry
from opreg_cuda import preamble
from opreg_native.rope import RopeKernel, mrope, rope

for function in (rope, mrope):
    registry.implement(
        function.__name__,
        backend="cuda",
        devices=["cuda"],
        features=["strided"],
        graph_safe=True,
        same_bits=True,
        symbolic=True,
        prepare=partial(preamble.load, RopeKernel),
    )(function)
