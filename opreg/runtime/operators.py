"""The process's registry, and the built-in operators under their own names, with their types.

The classes are for type checkers alone. Most have their reference's type. Those that take a batch, or whose result
depends on an argument, spell their signature out, and tests/runtime/test_operators.py holds them to the reference's.
"""

# mypy: disable-error-code="empty-body, overload-overlap"

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, TypedDict, TypeVar, Unpack, cast, overload

import torch
from torch import Tensor

import opreg_reference as reference
from opreg.ops.attention.batch import PagedBatch
from opreg.ops.recurrent.batch import StateBatch
from opreg.runtime.operator import Operator, built_in
from opreg.runtime.registry import Registry
from opreg_reference.formats import KvFormat

Key = TypeVar("Key", bound=Tensor | None)


class Rope(Operator):
    def __call__(
        self,
        positions: Tensor,
        query: Tensor,
        key: Key,
        head_size: int,
        cos_sin_cache: Tensor,
        is_neox: bool = True,
        *,
        inplace: bool = False,
    ) -> tuple[Tensor, Key]: ...


class Mrope(Operator):
    def __call__(
        self,
        positions: Tensor,
        query: Tensor,
        key: Key,
        head_size: int,
        cos_sin_cache: Tensor,
        is_neox: bool = True,
        *,
        sections: Sequence[int],
        interleaved: bool = False,
        inplace: bool = False,
    ) -> tuple[Tensor, Key]: ...


class AttentionOptions(TypedDict, total=False):
    soft_cap: float | None
    causal: bool
    window: int | None
    scale: float | None
    sinks: Tensor | None
    out: Tensor | None
    key_range: Tensor | None
    alibi_slopes: Tensor | None
    batch_invariant: bool


class DenseOptions(AttentionOptions, total=False):
    cu_seqlens_q: Tensor | None
    cu_seqlens_k: Tensor | None
    max_q_len: int | None
    max_kv_len: int | None


class PagedOptions(AttentionOptions, total=False):
    layout: Literal["NHD", "HND"]
    k_scale: float | Tensor | None
    v_scale: float | Tensor | None
    tree_mask: Tensor | None
    q_scale: float | Tensor | None
    kv_format: KvFormat | None


# fmt: off
class Attention(Operator):
    @overload
    def __call__(self, query: Tensor, key: Tensor, value: Tensor,
                 *, return_lse: Literal[False] = False, **options: Unpack[DenseOptions]) -> Tensor: ...
    @overload
    def __call__(self, query: Tensor, key: Tensor, value: Tensor,
                 *, return_lse: Literal[True], **options: Unpack[DenseOptions]) -> tuple[Tensor, Tensor]: ...
    @overload
    def __call__(self, query: Tensor, key: Tensor, value: Tensor,
                 *, return_lse: bool, **options: Unpack[DenseOptions]) -> Tensor | tuple[Tensor, Tensor]: ...
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...


class PagedAttention(Operator):
    @overload
    def __call__(self, query: Tensor, key_cache: Tensor, value_cache: Tensor, batch: PagedBatch,
                 *, return_lse: Literal[False] = False, **options: Unpack[PagedOptions]) -> Tensor: ...
    @overload
    def __call__(self, query: Tensor, key_cache: Tensor, value_cache: Tensor, batch: PagedBatch,
                 *, return_lse: Literal[True], **options: Unpack[PagedOptions]) -> tuple[Tensor, Tensor]: ...
    @overload
    def __call__(self, query: Tensor, key_cache: Tensor, value_cache: Tensor, batch: PagedBatch,
                 *, return_lse: bool, **options: Unpack[PagedOptions]) -> Tensor | tuple[Tensor, Tensor]: ...
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...
# fmt: on


class KvCacheWrite(Operator):
    __call__ = staticmethod(reference.kv_cache_write)


class RopeKvWrite(Operator):
    __call__ = staticmethod(reference.rope_kv_write)


class MergeAttention(Operator):
    __call__ = staticmethod(reference.merge_attention)


class AttentionBackward(Operator):
    __call__ = staticmethod(reference.attention_backward)


class MlaCacheWrite(Operator):
    __call__ = staticmethod(reference.mla_cache_write)


class RopeMlaWrite(Operator):
    __call__ = staticmethod(reference.rope_mla_write)


class KvCacheRead(Operator):
    __call__ = staticmethod(reference.kv_cache_read)


class CopyBlocks(Operator):
    __call__ = staticmethod(reference.copy_blocks)


class LocateTokens(Operator):
    __call__ = staticmethod(reference.locate_tokens)


class KvCacheAppend(Operator):
    __call__ = staticmethod(reference.kv_cache_append)


class RmsNorm(Operator):
    __call__ = staticmethod(reference.rms_norm)


class AddRmsNorm(Operator):
    __call__ = staticmethod(reference.add_rms_norm)


class RmsNormBackward(Operator):
    __call__ = staticmethod(reference.rms_norm_backward)


class ActAndMul(Operator):
    __call__ = staticmethod(reference.act_and_mul)


class ActAndMulBackward(Operator):
    __call__ = staticmethod(reference.act_and_mul_backward)


class CausalConv1d(Operator):
    def __call__(
        self,
        x: Tensor,
        weight: Tensor,
        state: Tensor,
        batch: StateBatch,
        *,
        bias: Tensor | None = None,
        activation: Literal["silu"] | None = "silu",
        out: Tensor | None = None,
    ) -> Tensor: ...


class GatedDeltaRule(Operator):
    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        log_decay: Tensor,
        beta: Tensor,
        state: Tensor,
        batch: StateBatch,
        *,
        scale: float | None = None,
        normalize: bool = True,
        out: Tensor | None = None,
        a_log: Tensor | None = None,
        dt_bias: Tensor | None = None,
        sigmoid_beta: bool = False,
    ) -> Tensor: ...


class Choice(TypedDict, total=False):
    backend: str | None
    variant: str | None
    device: torch.device | str | None
    dtype: torch.dtype | str | None


class TypedRegistry(Registry):
    if TYPE_CHECKING:

        @overload
        def get(self, op: Literal["rope"], **choice: Unpack[Choice]) -> Rope: ...
        @overload
        def get(self, op: Literal["mrope"], **choice: Unpack[Choice]) -> Mrope: ...
        @overload
        def get(self, op: Literal["kv_cache_write"], **choice: Unpack[Choice]) -> KvCacheWrite: ...
        @overload
        def get(self, op: Literal["rope_kv_write"], **choice: Unpack[Choice]) -> RopeKvWrite: ...
        @overload
        def get(self, op: Literal["attention"], **choice: Unpack[Choice]) -> Attention: ...
        @overload
        def get(self, op: Literal["paged_attention"], **choice: Unpack[Choice]) -> PagedAttention: ...
        @overload
        def get(self, op: Literal["merge_attention"], **choice: Unpack[Choice]) -> MergeAttention: ...
        @overload
        def get(self, op: Literal["attention_backward"], **choice: Unpack[Choice]) -> AttentionBackward: ...
        @overload
        def get(self, op: Literal["mla_cache_write"], **choice: Unpack[Choice]) -> MlaCacheWrite: ...
        @overload
        def get(self, op: Literal["rope_mla_write"], **choice: Unpack[Choice]) -> RopeMlaWrite: ...
        @overload
        def get(self, op: Literal["kv_cache_read"], **choice: Unpack[Choice]) -> KvCacheRead: ...
        @overload
        def get(self, op: Literal["copy_blocks"], **choice: Unpack[Choice]) -> CopyBlocks: ...
        @overload
        def get(self, op: Literal["locate_tokens"], **choice: Unpack[Choice]) -> LocateTokens: ...
        @overload
        def get(self, op: Literal["kv_cache_append"], **choice: Unpack[Choice]) -> KvCacheAppend: ...
        @overload
        def get(self, op: Literal["rms_norm"], **choice: Unpack[Choice]) -> RmsNorm: ...
        @overload
        def get(self, op: Literal["add_rms_norm"], **choice: Unpack[Choice]) -> AddRmsNorm: ...
        @overload
        def get(self, op: Literal["rms_norm_backward"], **choice: Unpack[Choice]) -> RmsNormBackward: ...
        @overload
        def get(self, op: Literal["act_and_mul"], **choice: Unpack[Choice]) -> ActAndMul: ...
        @overload
        def get(self, op: Literal["act_and_mul_backward"], **choice: Unpack[Choice]) -> ActAndMulBackward: ...
        @overload
        def get(self, op: Literal["causal_conv1d"], **choice: Unpack[Choice]) -> CausalConv1d: ...
        @overload
        def get(self, op: Literal["gated_delta_rule"], **choice: Unpack[Choice]) -> GatedDeltaRule: ...
        @overload
        def get(self, op: str, **choice: Unpack[Choice]) -> Operator: ...
        def get(self, op: str, **choice: Unpack[Choice]) -> Operator: ...


registry = cast(TypedRegistry, Registry())

rope: Rope = built_in("rope")
mrope: Mrope = built_in("mrope")
kv_cache_write: KvCacheWrite = built_in("kv_cache_write")
rope_kv_write: RopeKvWrite = built_in("rope_kv_write")
attention: Attention = built_in("attention")
paged_attention: PagedAttention = built_in("paged_attention")
merge_attention: MergeAttention = built_in("merge_attention")
attention_backward: AttentionBackward = built_in("attention_backward")
mla_cache_write: MlaCacheWrite = built_in("mla_cache_write")
rope_mla_write: RopeMlaWrite = built_in("rope_mla_write")
kv_cache_read: KvCacheRead = built_in("kv_cache_read")
copy_blocks: CopyBlocks = built_in("copy_blocks")
locate_tokens: LocateTokens = built_in("locate_tokens")
kv_cache_append: KvCacheAppend = built_in("kv_cache_append")
rms_norm: RmsNorm = built_in("rms_norm")
add_rms_norm: AddRmsNorm = built_in("add_rms_norm")
rms_norm_backward: RmsNormBackward = built_in("rms_norm_backward")
act_and_mul: ActAndMul = built_in("act_and_mul")
act_and_mul_backward: ActAndMulBackward = built_in("act_and_mul_backward")
causal_conv1d: CausalConv1d = built_in("causal_conv1d")
gated_delta_rule: GatedDeltaRule = built_in("gated_delta_rule")

PagedBatch._locate_tokens = locate_tokens  # which its module, lying below the runtime, cannot import
