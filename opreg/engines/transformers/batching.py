"""transformers' continuous batching: `generate_batch`, and the managers behind it.

Besides its own eager and SDPA, it admits an implementation with "flash" in its name. It gives that one the sequences'
bounds and no mask. Models take other paths under such a name, so a model has it only while a manager runs.
"""

import weakref
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel

from opreg.core.errors import InvalidInputError
from opreg.engines.transformers.attention import attend, tokens_first
from opreg.engines.transformers.lazy_mask import LazyMask
from opreg.engines.transformers.options import lacks, scoring
from opreg.engines.transformers.refusal import Refusal
from opreg.runtime.operators import attention

# The earlier releases of transformers 5 want a prefix, and leave the cache's update to the attention function.
NAME = "paged|opreg_flash" if "paged|sdpa" in AttentionInterface._global_mapping else "opreg_flash"


class InitBatching:
    """A model's `init_continuous_batching`, with the name changed until the manager stops."""

    def __init__(self, model: PreTrainedModel, names: tuple[str, ...]) -> None:
        self._model = weakref.ref(model)  # a cycle would keep a deleted model's memory until the next collection
        self._names = names  # under which the model runs on opreg

    def __reduce__(self) -> tuple[Any, ...]:
        return InitBatching, (self._model(), self._names)

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        model: Any = self._model()
        config = model.config
        name = config._attn_implementation
        if name not in self._names:
            return type(model).init_continuous_batching(model, *args, **keywords)
        text = config.get_text_config()
        config._attn_implementation_internal = text._attn_implementation_internal = NAME
        try:
            manager = type(model).init_continuous_batching(model, *args, **keywords)
        except BaseException:
            config._attn_implementation_internal = text._attn_implementation_internal = name
            raise
        manager._original_attn_impl = name  # which it restores when it stops
        return manager


def attend_batch(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None = None, **given: Any
) -> tuple[Tensor, None]:
    """query, key, value: [1, H, T, D], the sequences laid end to end."""
    if "write_index" not in given:  # such as the pass with which a manager measures the cache
        if not isinstance(attention_mask, LazyMask):
            raise InvalidInputError("this model is serving a continuous batching manager; stop that before this call")
        return attend(module, query, key, value, attention_mask, **given)
    cu_seqlens_q, cache = given.pop("cu_seq_lens_q"), given.pop("cache", None)
    if cause := "mask in continuous batching" if attention_mask is not None else lacks(module, query, key, None, given):
        raise Refusal(cause)
    window = _window(module)
    longest = "max_length" if "max_length_q" in given else "max_seqlen"  # its name in the earlier releases
    cu_seqlens_k, max_kv_len = given["cu_seq_lens_k"], given[f"{longest}_k"]
    if isinstance(cu_seqlens_k, dict):
        kind = "sliding_attention" if window else "full_attention"
        cu_seqlens_k, max_kv_len = cu_seqlens_k[kind], max_kv_len[kind]
    if cache is not None:
        rows = cache.update(key, value, module.layer_idx, given["read_index"], given["write_index"])
        key, value = (x.transpose(0, 1)[None] for x in rows)
    query, key, value = tokens_first(query, key, value)
    out = attention(
        query[0],
        key[0],
        value[0],
        causal=True,
        window=window,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        max_q_len=given[f"{longest}_q"],
        max_kv_len=max_kv_len,
        **scoring(module, given),
    )
    return out[None], None


def _window(module: Any) -> int | None:
    """By the config, as the manager chooses a layer's cache and would choose its mask."""
    kinds = getattr(module.config, "layer_types", None)
    kind = "sliding_attention" if kinds is None else kinds[module.layer_idx]
    if kind not in ("sliding_attention", "full_attention"):
        raise Refusal(f"{kind} in continuous batching")
    return getattr(module.config, "sliding_window", None) if kind == "sliding_attention" else None
