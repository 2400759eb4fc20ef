"""How views of one storage lie to each other, from their metadata alone."""

from opreg.core.call import TensorInfo

Slices = tuple[tuple[int, int, int | None], ...]


def are_disjoint(first: TensorInfo, second: TensorInfo, distance: int) -> bool:
    """True only if they share no element. The second begins `distance` bytes after the first.

    Besides tensors that lie one after the other, this knows those that keep to different parts of each row of some
    buffer, as the query and key of a fused QKV do.
    """

    def width(tensor: TensorInfo, period: int | None = None) -> int:
        dims = zip(tensor.shape, tensor.strides, strict=True)
        itemsize = tensor.dtype.itemsize
        last = sum((size - 1) * stride for size, stride in dims if period is None or stride * itemsize % period)
        return (last + 1) * itemsize

    periods = (stride * tensor.dtype.itemsize for tensor in (first, second) for stride in tensor.strides if stride)
    if any(width(first, period) <= distance % period <= period - width(second, period) for period in periods):
        return True
    return not -width(second) < distance < width(first)


def slices_of(whole: TensorInfo, part: TensorInfo, distance: int) -> Slices | None:
    """How to cut `part`, which begins `distance` bytes after `whole`, out of it; None if slicing cannot.

    For each dimension of `whole` this gives its number, the start, and the dimension of `part` that has the length,
    or None for a length of 1. The result differs from `part` only in dimensions of length 1.
    """
    offset, misalignment = divmod(distance, whole.dtype.itemsize)
    if part.dtype != whole.dtype or misalignment or offset < 0:
        return None
    left = [dim for dim, size in enumerate(part.shape) if size > 1]
    dims = [dim for dim, size in enumerate(whole.shape) if size > 1 and whole.strides[dim]]
    starts = {}
    for dim in sorted(dims, key=whole.stride, reverse=True):
        starts[dim], offset = divmod(offset, whole.strides[dim])
    slices = []
    for dim in dims:
        match = left.pop(0) if left and part.strides[left[0]] == whole.strides[dim] else None
        if starts[dim] + (1 if match is None else part.shape[match]) > whole.shape[dim]:
            return None
        slices.append((dim, starts[dim], match))
    is_expanded = len(dims) < sum(size > 1 for size in whole.shape)
    return None if left or offset or is_expanded else tuple(slices)
