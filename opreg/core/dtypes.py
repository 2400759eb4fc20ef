"""The dtypes that operators take, and their names."""

from collections.abc import Iterable

import torch

from opreg.core.errors import unknown

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)
CACHE_DTYPES = (*FLOATS, *FLOAT8, torch.uint8)  # uint8 is that of a cache with a `kv_format`
INDICES = (torch.int32, torch.int64)
EVERY_DTYPE = tuple(dict.fromkeys(value for value in vars(torch).values() if isinstance(value, torch.dtype)))

_ALIASES = {"fp32": "float32", "float": "float32", "fp16": "float16", "half": "float16", "bf16": "bfloat16"}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def parse_dtype(name: str | torch.dtype, among: Iterable[torch.dtype] = FLOATS) -> torch.dtype:
    """Return the dtype that a user means by "bfloat16", "BF16" or "torch.bfloat16", or raise ValueError."""
    plain = str(name).strip().lower().removeprefix("torch.")
    known = {dtype_name(dtype): dtype for dtype in among}
    try:
        return known[_ALIASES.get(plain, plain)]
    except KeyError:
        raise ValueError(unknown("dtype", str(name), known)) from None
