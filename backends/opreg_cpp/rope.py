"""`rope` and `mrope`."""

from functools import partial

from opreg_cpp import preamble
from opreg_cpp.claims import implement
from opreg_native.rope import RopeKernel, mrope, rope

load = partial(preamble.load, RopeKernel)

for function in (rope, mrope):
    implement(function.__name__, features=["strided"], declines=preamble.declines, prepare=load)(function)
