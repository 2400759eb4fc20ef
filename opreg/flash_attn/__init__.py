"""The functions of the `flash_attn` package, version 2: `from opreg.flash_attn import flash_attn_func`."""

from opreg.engines.flash_attn.functions import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)
from opreg.engines.flash_attn.kvcache import flash_attn_with_kvcache

__version__ = "2.8.3"  # of the interface, for code that tests it

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]
