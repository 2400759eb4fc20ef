"""The caches of a case of `paged_attention`. Whatever no query may see is NaN, or a block that does not exist."""

import torch
from torch import Tensor

from opreg.core.inputs import Inputs
from opreg_reference.attention import result_dtype

NO_BLOCK = 2**30


def random_caches(
    inputs: Inputs, is_seen: Tensor, heads: int, sizes: tuple[int, int], dtype: torch.dtype | None, layout: str | None
) -> dict[str, Tensor]:
    """`is_seen` is bool `[blocks, block_size]`."""

    def cache(size: int) -> Tensor:
        rows = inputs.normal(*is_seen.shape, heads, size, dtype=result_dtype(inputs.dtype, None))  # not float8
        rows.masked_fill_(~is_seen[..., None, None], torch.nan)
        return inputs.tensor(rows.transpose(1, 2) if layout == "HND" else rows, dtype)

    return {"key_cache": cache(sizes[0]), "value_cache": cache(sizes[1])}
