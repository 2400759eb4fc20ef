"""The options that FlashAttention-3 adds to those of version 2: chunks, and `qv`."""

from collections.abc import Sequence
from operator import index

import torch
from torch import Tensor

from opreg.core.errors import InvalidInputError
from opreg.core.validation import is_plain
from opreg.engines.flash_attn.options import FAR, Options, bad_shape, translate


def translate_v3(
    q: Tensor,
    v: Tensor,
    qv: Tensor | None,
    softmax_scale: float | None,
    causal: bool,
    window_size: Sequence[int],
    attention_chunk: int,
    softcap: float,
) -> tuple[Options, bool, int]:
    """The results of `translate`, and the chunk. The scale is always set, since opreg has no default for MLA."""
    if qv is not None:
        if qv.shape != (*q.shape[:-1], v.shape[-1]):
            raise bad_shape("qv", qv, ", ".join(map(str, (*q.shape[:-1], v.shape[-1]))))
        if qv.dtype != q.dtype or qv.device != q.device or q.itemsize == 1 or v.itemsize == 1:
            raise InvalidInputError(f"qv is {qv.dtype} on {qv.device}, but must be like q, and q and v not float8")
    if softmax_scale is None:
        softmax_scale = max(q.shape[-1] + (0 if qv is None else qv.shape[-1]), 1) ** -0.5
    try:
        chunk = min(max(index(attention_chunk), 0), FAR)
    except TypeError:
        raise InvalidInputError(f"attention_chunk is {attention_chunk!r}, but must be an int") from None
    options, is_complete = translate(softmax_scale, causal, window_size, softcap, None)
    return options, is_complete and not chunk, chunk


def need_joinable(k: Tensor, v: Tensor) -> None:
    if k.shape[:-1] != v.shape[:-1] or k.dtype != v.dtype or k.device != v.device:
        raise InvalidInputError("with qv, the keys and the values must differ only in their last dimension")


def join_qv(q: Tensor, qv: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """`q · k + qv · v` is one product with keys `[v, k]`, whose start is the values: absorbed MLA."""
    size = v.shape[-1]
    keys = v.as_strided((*v.shape[:-1], size + k.shape[-1]), v.stride()) if _follows(k, v) else torch.cat([v, k], -1)
    return torch.cat([qv, q], dim=-1), keys, keys[..., :size]


def _follows(k: Tensor, v: Tensor) -> bool:
    """Whether each key lies just behind its value, as in a latent cache. A traced tensor has no address."""
    if torch.compiler.is_compiling() or not (is_plain(k) and is_plain(v)) or k.requires_grad or v.requires_grad:
        return False
    if k.stride() != v.stride() or k.storage_offset() != v.storage_offset() + v.shape[-1] * v.stride(-1):
        return False
    return not k.is_meta and k.untyped_storage().data_ptr() == v.untyped_storage().data_ptr()


def heads_first(lse: Tensor) -> Tensor:
    """FlashAttention-3's lse: `[..., nheads, tokens]`. Like opreg's, it is `-inf` where no key is seen."""
    return lse.transpose(-1, -2).contiguous()
