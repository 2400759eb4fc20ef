"""The blocks of two caches of any rank, in the one rank that a kernel takes."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from opreg.core.call import Call

DIMS = 4  # of a block, once folded


@dataclass(frozen=True)
class BlockViews:
    """Gives the source and the target of `copy_blocks` the shape `[blocks, *shape]`, and brings `pairs` to them."""

    dim: int
    shape: Sequence[int]
    source_strides: Sequence[int]
    target_strides: Sequence[int]

    @classmethod
    def of(cls, call: Call) -> "BlockViews":
        """Dimensions that nest in both caches become one. The result may still have more than DIMS."""
        dim = int(call.dim) % call.target.ndim
        dims = zip(call.target.shape, call.source.strides, call.target.strides, strict=True)
        inner = [tuple(map(int, each)) for index, each in enumerate(dims) if index != dim and each[0] > 1]
        folded: list[tuple[int, ...]] = []  # from the innermost, as (size, source stride, target stride)
        for size, *strides in sorted(inner, key=lambda each: each[2]):
            if folded and strides == [folded[-1][0] * stride for stride in folded[-1][1:]]:
                folded[-1] = (size * folded[-1][0], *folded[-1][1:])
            else:
                folded.append((size, *strides))
        folded += [(1, 0, 0)] * (DIMS - len(folded))
        return cls(dim, *zip(*reversed(folded), strict=True))

    def __call__(self, source: Tensor, target: Tensor, pairs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        if pairs.device != target.device:
            pairs = pairs.to(target.device, non_blocking=True)
        return self._view(source, self.source_strides), self._view(target, self.target_strides), pairs

    def _view(self, cache: Tensor, strides: Sequence[int]) -> Tensor:
        return cache.as_strided((cache.shape[self.dim], *self.shape), (cache.stride(self.dim), *strides))
