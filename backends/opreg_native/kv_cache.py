"""`kv_cache_write` and `rope_kv_write` as calls of the preamble kernel. Unread options were compiled into it."""

from collections.abc import Callable, Sequence
from typing import Protocol

from torch import Tensor

from opreg import Call, kit

Scale = float | Tensor | None


class WriteKernel(Protocol):
    def __call__(
        self,
        key: Tensor,
        value: Tensor,
        key_cache: Tensor,
        value_cache: Tensor,
        slot_mapping: Tensor,
        heads_first: bool,
        k_scale: Scale,
        v_scale: Scale,
        mark: int,  # the address of `kit.skip_mark`
        threads: int = 1,  # of the CPU
        /,
    ) -> None: ...


class RopeWriteKernel(Protocol):
    def __call__(
        self,
        positions: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        cos_sin_cache: Tensor,
        key_cache: Tensor,
        value_cache: Tensor,
        slot_mapping: Tensor,
        heads_first: bool,
        k_scale: Scale,
        v_scale: Scale,
        q_norm: Tensor | None,
        k_norm: Tensor | None,
        eps: float,
        weight_offset: float,
        mark: int,  # the address of `kit.skip_mark`
        threads: int = 1,  # of the CPU
        /,
    ) -> None: ...


def with_mark(op: str, load: Callable[[Call], object]) -> Callable[[Call], tuple[object, int]]:
    """The `prepare` of a kernel that marks the writes that it loses."""
    return lambda call: (load(call), kit.skip_mark(op, call.device).data_ptr())


def kv_cache_write(
    plan: tuple[WriteKernel, int],
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    *,
    layout: str = "NHD",
    k_scale: Scale = None,
    v_scale: Scale = None,
    kv_format: kit.KvFormat | None = None,
) -> None:
    kernel, mark = plan
    kernel(key, value, key_cache, value_cache, slot_mapping, layout == "HND", k_scale, v_scale, mark)


def rope_kv_write(
    plan: tuple[RopeWriteKernel, int],
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    head_size: int,
    cos_sin_cache: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    *,
    is_neox: bool = True,
    sections: Sequence[int] | None = None,
    interleaved: bool = False,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    layout: str = "NHD",
    k_scale: Scale = None,
    v_scale: Scale = None,
    kv_format: kit.KvFormat | None = None,
) -> None:
    kernel, mark = plan
    kernel(
        positions,
        query,
        key,
        value,
        cos_sin_cache,
        key_cache,
        value_cache,
        slot_mapping,
        layout == "HND",
        k_scale,
        v_scale,
        q_norm,
        k_norm,
        eps,
        weight_offset,
        mark,
    )
