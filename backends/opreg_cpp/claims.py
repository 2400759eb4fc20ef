"""What all of this backend's implementations claim."""

from functools import partial

from opreg import registry

implement = partial(registry.implement, backend="cpp", devices=["cpu"], graph_safe=True, same_bits=True, symbolic=True)
