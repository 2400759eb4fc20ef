"""The backends for DeepSeek's latent attention. vLLM does the projections, and says which sequences take which form."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.attention import mla_attention as common
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend

from opreg.engines.vllm.attention import HOPPER, Claims
from opreg.ops.attention.batch import PagedBatch
from opreg.runtime import operators

FLOAT8 = "fp8", "fp8_e4m3"  # vLLM reads any float8 latent cache as e4m3


@dataclass
class Absorbed(common.MLACommonDecodeMetadata):
    batch: PagedBatch


class Builder(common.MLACommonMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    query_len_support = common.QueryLenSupport.VARLEN
    # Up to this many queries, a sequence takes the absorbed form. At DeepSeek's sizes, that form does less arithmetic
    # than decompressing the keys up to 170 queries.
    reorder_batch_threshold = 128

    def _build_decode(
        self,
        block_table_tensor: Tensor,
        seq_lens_device: Tensor,
        max_seq_len: int,
        query_start_loc_cpu: Tensor,
        query_start_loc_device: Tensor,
        num_decode_tokens: int,
        max_query_len: int,
        dcp_tot_seq_lens_device: Tensor | None,
    ) -> Absorbed:
        # `max_query_len` counts the step's prefills too.
        hints = {"max_q_len": int(query_start_loc_cpu.diff().max()), "max_kv_len": int(max_seq_len)}
        batch = PagedBatch(block_table_tensor, seq_lens_device, query_start_loc_device, **hints)
        return Absorbed(block_table_tensor, seq_lens_device, dcp_tot_seq_lens_device, batch)


class Impl(common.MLACommonImpl):
    supports_pcp = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.supports_quant_query_input = False  # so vLLM leaves the query in 16 bits

    def do_kv_cache_update(
        self,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor,
        kv_cache_dtype: str,
        k_scale: Tensor,
        skip_scale: bool = False,
    ) -> None:
        """`skip_scale` says that the scale is 1."""
        if kv_cache.numel():  # a run that measures memory has no cache yet
            cache, scale = (
                (kv_cache.view(torch.float8_e4m3fn), k_scale) if kv_cache_dtype in FLOAT8 else (kv_cache, None)
            )
            # The operator joins two parts. A model without rotary channels has one, which is cut in two.
            latent, rest = (kv_c_normed, k_pe.squeeze(1)) if k_pe.shape[-1] else kv_c_normed.chunk(2, dim=-1)
            operators.mla_cache_write(latent, rest, cache, slot_mapping.flatten()[: len(latent)], scale=scale)

    def forward_mqa(
        self, q: Tensor | tuple[Tensor, Tensor], kv_c_and_k_pe_cache: Tensor, attn_metadata: Any, layer: Any
    ) -> tuple[Tensor, None]:
        rows = kv_c_and_k_pe_cache.unsqueeze(2)
        stored = layer._k_scale if self.kv_cache_dtype in FLOAT8 else None
        query = torch.cat(q, dim=-1) if isinstance(q, tuple) else q
        output = operators.paged_attention(
            query,
            rows,
            rows[..., : self.kv_lora_rank],
            attn_metadata.decode.batch,
            scale=self.scale,
            q_scale=layer._q_scale if query.itemsize == 1 else None,
            k_scale=stored,
            v_scale=stored,
        )
        return output, None


class Backend(Claims, common.MLACommonBackend):
    supported_kv_cache_dtypes: ClassVar = ["auto", "float16", "bfloat16", *FLOAT8]

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        """The CUDA kernel for latents needs Hopper."""
        return bool(capability.major == HOPPER)

    @staticmethod
    def get_name() -> str:
        return "OPREG_MLA"

    @staticmethod
    def get_impl_cls() -> type:
        return Impl

    @staticmethod
    def get_builder_cls() -> type:
        return Builder


class Prefill(MLAPrefillBackend):
    """Attention on decompressed keys: first a step's new tokens, then each chunk of their cached prefix."""

    @staticmethod
    def get_name() -> str:
        return "OPREG"

    def supports_out(self) -> bool:
        return True

    def run_prefill_new_tokens(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        return_softmax_lse: bool,
        out: Tensor | None = None,
        output_scale: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        step = self._prefill_metadata
        keys = step.query_start_loc, step.max_query_len
        output, lse = self._attend(q, k, v, step, *keys, causal=True, out=out)
        return (output, lse.T.contiguous()) if return_softmax_lse else output

    def run_prefill_context_chunk(
        self, chunk: Any, q: Tensor, k: Tensor, v: Tensor, out: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        output, lse = self._attend(q, k, v, chunk, chunk.cu_seq_lens, chunk.max_seq_len, causal=False, out=out)
        return output, lse.T.contiguous()  # vLLM's is [H, T]

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, queries: Any, cu_seqlens_k: Tensor, max_kv_len: int, **options: Any
    ) -> tuple[Tensor, Tensor]:
        output, lse = operators.attention(
            q,
            k,
            v,
            scale=float(self.scale),
            cu_seqlens_q=queries.query_start_loc,
            cu_seqlens_k=cu_seqlens_k,
            max_q_len=int(queries.max_query_len),
            max_kv_len=int(max_kv_len),
            return_lse=True,
            batch_invariant=bool(envs.VLLM_BATCH_INVARIANT),
            **options,
        )
        return output, lse
