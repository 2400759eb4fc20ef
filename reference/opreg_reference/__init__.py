"""What each operator means, in plain, slow torch. A function's signature here is its operator's."""

from opreg_reference.attention import attention, attention_backward, merge_attention, paged_attention
from opreg_reference.kv_cache import kv_cache_write
from opreg_reference.rope import mrope, rope
from opreg_reference.rope_kv_write import rope_kv_write

__all__ = [
    "attention",
    "attention_backward",
    "kv_cache_write",
    "merge_attention",
    "mrope",
    "paged_attention",
    "rope",
    "rope_kv_write",
]
