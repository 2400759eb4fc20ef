"""The attention backend: decoders, encoders and cross-attention, with the cache write."""

from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    MultipleOf,
)
from vllm.v1.attention.backends.registry import register_backend

from opreg.engines.vllm import formats
from opreg.ops.attention.batch import PagedBatch
from opreg.runtime import operators
from opreg_reference.formats import SIZE_MULTIPLE

FLOAT8 = {"fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
ENCODERS = AttentionType.ENCODER, AttentionType.ENCODER_ONLY  # they have no cache, and see all their tokens
HOPPER = 9
FAR = 2**30  # further than any key


@dataclass
class Step:
    """What all layers of one step share. The tensors are vLLM's own buffers, which a CUDA graph reads anew."""

    batch: PagedBatch
    starts: Tensor  # of each sequence's queries
    causal: bool | Tensor  # a tensor has a flag for each sequence
    slot_mapping: Tensor  # cross-attention replaces it
    key_ranges: dict[tuple[int, int, bool, bool], Tensor] = field(default_factory=dict)

    def key_range(self, window: int, tokens: int, is_cached: bool) -> Tensor:
        """A window on both sides of each query, or on one in a sequence that is flagged as causal.

        It is computed once a step, and once more in a capture, so that the graph holds the computation.
        """
        name = window, tokens, is_cached, self.starts.is_cuda and torch.cuda.is_current_stream_capturing()
        if name not in self.key_ranges:
            ends = self.starts[1:]
            rows = torch.arange(tokens, dtype=ends.dtype, device=ends.device)
            sequences = torch.searchsorted(ends, rows, right=True).clamp_(max=len(ends) - 1)
            first_keys = ends - self.batch.kv_lens if is_cached else self.starts[:-1]
            positions = rows - first_keys[sequences]
            stops = positions + window
            if is_cached and isinstance(self.causal, Tensor):
                stops = stops.where(self.causal[sequences] == 0, positions + 1)
            self.key_ranges[name] = torch.stack([positions - (window - 1), stops], dim=1)
        return self.key_ranges[name]


class Builder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.ALWAYS
    supports_draft_decode_metadata_update = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:  # abstract in vLLM
        super().__init__(*args, **kwargs)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Step:
        step = common_attn_metadata
        hints = {"max_q_len": int(step.max_query_len), "max_kv_len": int(step.max_seq_len)}
        batch = PagedBatch(step.block_table_tensor, step.seq_lens, step.query_start_loc, **hints)
        return Step(batch, step.query_start_loc, step.causal, step.slot_mapping)

    def update_draft_decode_metadata(self, metadata: Step) -> None:
        """vLLM has advanced the lengths in place, so what was derived from them is stale."""
        metadata.batch = replace(metadata.batch)
        metadata.key_ranges.clear()


class Impl(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
        **unset: object,  # a layer that sets any other is left to vLLM
    ) -> None:
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads or num_heads, head_size
        self.scale, self.window = float(scale), max(sliding_window or 0, 0) or None
        self.kv_cache_dtype, self.is_cached = kv_cache_dtype, attn_type not in ENCODERS
        self.scoring: dict[str, Any] = {
            "scale": self.scale,
            "soft_cap": max(logits_soft_cap or 0, 0) or None,
            "sinks": sinks,
            "alibi_slopes": None if alibi_slopes is None else torch.tensor(alibi_slopes, dtype=torch.float32),
        }

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if self.is_cached and kv_cache.numel():  # a run that measures memory has no cache yet
            keys, values, storage = self._caches(layer, kv_cache)
            operators.kv_cache_write(key, value, keys, values, slot_mapping[: len(key)], **storage)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Step | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        """vLLM passes the last two only to a backend that offers to quantise its output."""
        if (step := attn_metadata) is None:  # the run that measures memory
            return output.zero_()
        has_flags = self.is_cached and isinstance(step.causal, Tensor)
        causal = self.is_cached and not has_flags and bool(step.causal)
        options: dict[str, Any] = self.scoring | {"causal": causal, "out": output}
        if causal:
            options["window"] = self.window
        elif self.window or has_flags:
            options["key_range"] = step.key_range(self.window or FAR, len(query), self.is_cached)
        if self.is_cached:
            keys, values, storage = self._caches(layer, kv_cache)
            if query.itemsize == 1:  # the model has quantised it
                options["q_scale"] = layer._q_scale
            operators.paged_attention(query, keys, values, step.batch, **storage, **options)
        else:
            options |= dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), step.starts)
            options |= dict.fromkeys(("max_q_len", "max_kv_len"), step.batch.max_q_len)
            operators.attention(query, key, value, **options)
        return output

    def _caches(self, layer: Any, kv_cache: Tensor) -> tuple[Tensor, Tensor, dict[str, Any]]:
        """vLLM's is `[blocks, H, block_size, Dk + Dv]`, with float8 as bytes. Kept views would stop it being freed."""
        if kv_format := formats.NAMES.get(self.kv_cache_dtype):
            return *formats.caches_in(kv_cache, kv_format, self.head_size), {"kv_format": kv_format}
        storage: dict[str, Any] = {"layout": "HND"}
        if float8 := FLOAT8.get(self.kv_cache_dtype):
            kv_cache = kv_cache.view(float8)
            storage |= {"k_scale": layer._k_scale, "v_scale": layer._v_scale}
        keys, values = kv_cache.split_with_sizes((self.head_size, kv_cache.shape[-1] - self.head_size), dim=-1)
        return keys, values, storage


class Claims(AttentionBackend):
    """What this backend shares with MLA's."""

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        """vLLM derives block sizes from this, for hybrid models and for windows. The TMA loads no others."""
        return [MultipleOf(16)]

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        """vLLM makes its own attention invariant, together with the rest of the layer."""
        return False

    @classmethod
    def supports_kv_connector(cls) -> bool:
        """A connector may read a backend's metadata, or expect the backend's name of the engine at its other end."""
        return False

    @classmethod
    def supports_combination(
        cls,
        head_size: int,
        dtype: torch.dtype,
        kv_cache_dtype: str | None,
        block_size: int | None,
        use_mla: bool,
        has_sink: bool,
        use_sparse: bool,
        use_mm_prefix: bool,
        device_capability: Any,
    ) -> str | None:
        if kv_cache_dtype in ("float16", "bfloat16") and getattr(torch, kv_cache_dtype) != dtype:
            return f"a {kv_cache_dtype} cache needs a {kv_cache_dtype} model"
        if kv_cache_dtype in FLOAT8 and device_capability.major != HOPPER:
            return "a float8 cache is served only on Hopper"
        if kv_cache_dtype in formats.NAMES and head_size % SIZE_MULTIPLE:
            return f"a {kv_cache_dtype} cache needs a head size that is a multiple of {SIZE_MULTIPLE}"
        return None


class Backend(Claims):
    forward_includes_kv_cache_update = False
    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes: ClassVar = ["auto", "float16", "bfloat16", *FLOAT8, *formats.NAMES]
    customize_spec = staticmethod(formats.with_page_size)

    @staticmethod
    def get_name() -> str:
        return "OPREG"

    @staticmethod
    def get_impl_cls() -> type:
        return Impl

    @staticmethod
    def get_builder_cls() -> type:
        return Builder

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        """Those of the CUDA kernels."""
        return list(range(8, 257, 8))

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return bool(capability.major >= 8)

    @classmethod
    def validate_configuration(cls, *args: Any, **needs: Any) -> list[str]:
        reasons: list[str] = super().validate_configuration(*args, **needs)
        if needs.get("attn_type") == AttentionType.ENCODER and needs.get("has_sliding_window"):
            reasons.append("vLLM's backends differ on the window of an encoder that feeds a decoder")
        return reasons

    @classmethod
    def _always(cls, *_: object) -> bool:
        return True

    supports_attn_type = supports_head_size_v = supports_non_causal = supports_sliding_window = _always
    supports_sink = supports_per_head_quant_scales = _always


register_backend(Backend.get_name(), ".".join(Backend.full_cls_name()))  # a layer looks its backend's name up
