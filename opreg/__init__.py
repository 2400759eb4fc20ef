"""LLM inference operators with interchangeable backends. Model code calls `opreg.rope(...)` and its like."""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

from opreg.core.call import Call
from opreg.core.errors import (
    ConfigError,
    InvalidInputError,
    NoBackendError,
    OpregError,
    ParityError,
    UnknownOpError,
)
from opreg.core.inputs import Inputs
from opreg.core.marks import check_writes
from opreg.core.spec import Case, Gradient, OpSpec, Tolerance
from opreg.layers import MRotaryEmbedding, RotaryEmbedding, get_rope, mrope_positions, reshape_and_cache
from opreg.ops.attention.batch import PagedBatch
from opreg.ops.kv_cache.allocation import empty_kv_cache
from opreg.ops.recurrent.batch import StateBatch
from opreg.pickles import register_moved_modules
from opreg.runtime.operators import (
    act_and_mul,
    act_and_mul_backward,
    add_rms_norm,
    attention,
    attention_backward,
    causal_conv1d,
    copy_blocks,
    gated_delta_rule,
    kv_cache_append,
    kv_cache_read,
    kv_cache_write,
    locate_tokens,
    merge_attention,
    mla_cache_write,
    mrope,
    paged_attention,
    registry,
    rms_norm,
    rms_norm_backward,
    rope,
    rope_kv_write,
    rope_mla_write,
)

__version__ = "0.3.0"

__all__ = [
    "Call",
    "Case",
    "ConfigError",
    "Gradient",
    "Inputs",
    "InvalidInputError",
    "MRotaryEmbedding",
    "NoBackendError",
    "OpSpec",
    "OpregError",
    "PagedBatch",
    "ParityError",
    "RotaryEmbedding",
    "StateBatch",
    "Tolerance",
    "UnknownOpError",
    "act_and_mul",
    "act_and_mul_backward",
    "add_rms_norm",
    "attention",
    "attention_backward",
    "causal_conv1d",
    "check_writes",
    "copy_blocks",
    "empty_kv_cache",
    "gated_delta_rule",
    "get_rope",
    "kv_cache_append",
    "kv_cache_read",
    "kv_cache_write",
    "locate_tokens",
    "merge_attention",
    "mla_cache_write",
    "mrope",
    "mrope_positions",
    "paged_attention",
    "registry",
    "reshape_and_cache",
    "rms_norm",
    "rms_norm_backward",
    "rope",
    "rope_kv_write",
    "rope_mla_write",
]

register_moved_modules()

if TYPE_CHECKING:
    from opreg import flash_attn as flash_attn
    from opreg import flash_attn_interface as flash_attn_interface
    from opreg import transformers as transformers
else:

    def __getattr__(name: str) -> ModuleType:
        """The adapters are imported when they are first used, since one imports transformers."""
        if name not in ("flash_attn", "flash_attn_interface", "transformers"):
            raise AttributeError(f"module 'opreg' has no attribute {name!r}")
        return import_module(f"opreg.{name}")
