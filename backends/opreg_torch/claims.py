"""What all of this backend's implementations claim."""

from functools import partial

from opreg import registry

implement = partial(registry.implement, backend="torch", graph_safe=True, same_bits=True, symbolic=True)
