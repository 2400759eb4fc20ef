"""A cache's format, as the macros of csrc/format.h."""

import torch

from opreg.kit import KvFormat, codings


def defines(dtype: torch.dtype, kv_format: KvFormat | None = None, alignment: int = 16) -> dict[str, object]:
    key_bits, value_bits = (coding.bits if coding else 8 * dtype.itemsize for coding in codings(kv_format))
    return {"cache_dtype": dtype, "key_bits": key_bits, "value_bits": value_bits, "cache_alignment": alignment}
