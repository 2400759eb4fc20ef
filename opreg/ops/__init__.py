"""The built-in operators' specs. Their parity cases are in `cases`, their maths in `opreg_reference`."""

from opreg.ops.attention import ATTENTION
from opreg.ops.kv_cache import KV_CACHE_WRITE
from opreg.ops.merge_attention import MERGE_ATTENTION
from opreg.ops.paged_attention import PAGED_ATTENTION
from opreg.ops.rope import MROPE, ROPE
from opreg.ops.rope_kv_write import ROPE_KV_WRITE

SPECS = (ROPE, MROPE, KV_CACHE_WRITE, ROPE_KV_WRITE, ATTENTION, PAGED_ATTENTION, MERGE_ATTENTION)
