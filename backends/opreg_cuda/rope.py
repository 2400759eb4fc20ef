"""`rope` and `mrope`."""

from functools import partial

from opreg_cuda import preamble
from opreg_cuda.claims import implement
from opreg_native.rope import RopeKernel, mrope, rope

load = partial(preamble.load, RopeKernel)

for function in (rope, mrope):
    implement(function.__name__, features=["strided"], same_bits=True, prepare=load)(function)
