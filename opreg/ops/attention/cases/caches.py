"""The caches of a case of `paged_attention`. Whatever no query may see is NaN, or a block that does not exist."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from opreg.core.inputs import Inputs
from opreg.ops.kv_cache.cases.write import packed
from opreg_reference.attention import result_dtype
from opreg_reference.formats import Coding, codings

NO_BLOCK = 2**30


def random_caches(
    inputs: Inputs,
    is_seen: Tensor,
    heads: int,
    sizes: tuple[int, int],
    dtype: torch.dtype | None,
    options: Mapping[str, Any],
) -> dict[str, Tensor]:
    """`is_seen` is bool `[blocks, block_size]`. `options` may have a layout and a format."""

    def cache(size: int, coding: Coding | None) -> Tensor:
        rows = inputs.normal(*is_seen.shape, heads, size, dtype=result_dtype(inputs.dtype, None))  # not float8
        rows.masked_fill_(~is_seen[..., None, None], torch.nan)
        if coding:
            return packed(inputs, rows, coding)
        return inputs.tensor(rows.transpose(1, 2) if options.get("layout") == "HND" else rows, dtype)

    key_coding, value_coding = codings(options.get("kv_format"))
    return {"key_cache": cache(sizes[0], key_coding), "value_cache": cache(sizes[1], value_coding)}
