"""The functions of FlashAttention-3: `from opreg.flash_attn_interface import flash_attn_with_kvcache`."""

from opreg.engines.flash_attn.v3.functions import flash_attn_func, flash_attn_qkvpacked_func, flash_attn_varlen_func
from opreg.engines.flash_attn.v3.kvcache import flash_attn_with_kvcache
from opreg.engines.flash_attn.v3.splits import flash_attn_combine, get_scheduler_metadata

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]
