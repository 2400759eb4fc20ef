"""What all of this backend's implementations claim."""

from functools import partial

from opreg import registry
from opreg_triton import target

implement = partial(
    registry.implement,
    backend="triton",
    devices=target.DEVICES,
    graph_safe=True,
    symbolic=True,
    declines=target.declines,
)
