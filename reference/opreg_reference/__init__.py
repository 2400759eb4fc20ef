"""What each operator means, in plain, slow torch. A function's signature here is its operator's."""

from opreg_reference.activation import act_and_mul, act_and_mul_backward
from opreg_reference.append import kv_cache_append
from opreg_reference.attention import attention, attention_backward, merge_attention, paged_attention
from opreg_reference.cache_copy import copy_blocks, kv_cache_read
from opreg_reference.kv_cache import kv_cache_write
from opreg_reference.locate import locate_tokens
from opreg_reference.mla import mla_cache_write, rope_mla_write
from opreg_reference.norm import add_rms_norm, rms_norm, rms_norm_backward
from opreg_reference.recurrent import causal_conv1d, gated_delta_rule
from opreg_reference.rope import mrope, rope
from opreg_reference.rope_kv_write import rope_kv_write

__all__ = [
    "act_and_mul",
    "act_and_mul_backward",
    "add_rms_norm",
    "attention",
    "attention_backward",
    "causal_conv1d",
    "copy_blocks",
    "gated_delta_rule",
    "kv_cache_append",
    "kv_cache_read",
    "kv_cache_write",
    "locate_tokens",
    "merge_attention",
    "mla_cache_write",
    "mrope",
    "paged_attention",
    "rms_norm",
    "rms_norm_backward",
    "rope",
    "rope_kv_write",
    "rope_mla_write",
]
