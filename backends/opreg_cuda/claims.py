"""What all of this backend's implementations claim."""

from functools import partial

from opreg import registry

MOST_THREADS = 2**31 - 1024  # of a launch, since kernels divide a thread's index as a 31-bit number

implement = partial(registry.implement, backend="cuda", devices=["cuda"], graph_safe=True, symbolic=True)
