"""What all of this backend's implementations claim."""

from functools import partial

from opreg import Call, registry
from opreg.kit import CacheShape

MOST_THREADS = 2**31 - 1024  # of a launch, since kernels divide a thread's index as a 31-bit number
LARGEST_PACKED_HEAD = 1024  # a warp holds a whole row

implement = partial(registry.implement, backend="cuda", devices=["cuda"], graph_safe=True, symbolic=True)


def declines_packed_rows(call: Call) -> str | None:
    shapes = (CacheShape.of_keys(call.arguments), CacheShape.of_values(call.arguments)) if call.kv_format else ()
    if any(shape.head_size > LARGEST_PACKED_HEAD for shape in shapes):
        return f"takes a kv_format with heads of up to {LARGEST_PACKED_HEAD} elements"
    return None
