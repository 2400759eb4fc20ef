"""The cache write for servers that keep keys and values in one tensor."""

from torch import Tensor

from opreg.core.errors import InvalidInputError
from opreg.runtime.operators import kv_cache_write


def reshape_and_cache(key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor) -> None:
    """Store each token's key and value at its slot. A negative slot is padding.

    Args:
        key, value: `[T, H, D]`.
        kv_cache: `[2, blocks, H, block_size, D]`, keys then values.
        slot_mapping: `[T]` or shorter.
    """
    if not isinstance(kv_cache, Tensor) or kv_cache.dim() != 5 or kv_cache.shape[0] != 2:
        came = list(kv_cache.shape) if isinstance(kv_cache, Tensor) else type(kv_cache).__name__
        raise InvalidInputError(f"kv_cache must be a tensor [2, blocks, H, block_size, D], got {came}")
    kv_cache_write(key, value, kv_cache[0], kv_cache[1], slot_mapping, layout="HND")
