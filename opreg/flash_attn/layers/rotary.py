"""`flash_attn`'s rotary embedding, on `opreg.rope`."""

import torch
from torch import Tensor

from opreg.core.errors import InvalidInputError
from opreg.core.validation import need
from opreg.engines.flash_attn.options import bad_shape, split_qkv
from opreg.engines.flash_attn.rotation import rotated
from opreg.flash_attn.ops.triton.rotary import apply_rotary

__all__ = [
    "RotaryEmbedding",
    "apply_rotary",
    "apply_rotary_emb",
    "apply_rotary_emb_func",
    "apply_rotary_emb_kv_",
    "apply_rotary_emb_qkv_",
    "apply_rotary_emb_torch",
    "rotate_half",
]


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """Rotate the first `rotary_dim` elements of each head. `x` has a gradient.

    Args:
        x: `[batch, seqlen, nheads, headdim]` or, with `cu_seqlens`, `[total, nheads, headdim]`.
        cos: `[positions, rotary_dim / 2]`, in float32 or the dtype of `x`.
        sin: As `cos`.
        interleaved: Element `2i` pairs with `2i + 1`. Otherwise, `i` pairs with `i + rotary_dim / 2`.
        inplace: Write the result to `x`.
        seqlen_offsets: An int or `[batch]`: the position of each sequence's first token.
        cu_seqlens: `[batch + 1]`, where each sequence begins and ends. Rows outside them stay as they are.
        max_seqlen: Not needed.
    """
    return apply_rotary(x, cos, sin, seqlen_offsets, cu_seqlens, max_seqlen, interleaved, inplace)


apply_rotary_emb_func = apply_rotary_emb


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """Rotate the queries and keys of `qkv` in place, and return it.

    It is `[batch, seqlen, 3, nheads, headdim]` or `[batch, seqlen, num_heads_q + 2 * nheads_k, headdim]`. The keys
    take `cos_k` and `sin_k` where those are given.
    """
    q, k, _ = split_qkv(qkv, num_heads_q)
    if cos_k is None and sin_k is None:  # one call serves both
        both = qkv[:, :, :2] if qkv.ndim == 5 else qkv[:, :, : q.shape[2] + k.shape[2]]
        both.copy_(rotated(both.flatten(2, -2), cos, sin, interleaved, seqlen_offsets).view(both.shape))
        return qkv
    new_q = rotated(q, cos, sin, interleaved, seqlen_offsets)
    new_k = rotated(k, cos if cos_k is None else cos_k, sin if sin_k is None else sin_k, interleaved, seqlen_offsets)
    q.copy_(new_q)
    k.copy_(new_k)
    return qkv


def apply_rotary_emb_kv_(
    kv: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, seqlen_offsets: int | Tensor = 0
) -> Tensor:
    """Rotate the keys of `kv`, `[batch, seqlen, 2, nheads_k, headdim]`, in place, and return it."""
    apply_rotary_emb(_keys_of(kv), cos, sin, interleaved, True, seqlen_offsets)
    return kv


def _keys_of(kv: Tensor) -> Tensor:
    if kv.ndim != 5 or kv.shape[2] != 2:
        raise bad_shape("kv", kv, "batch, seqlen, 2, nheads_k, headdim")
    return kv[:, :, 0]


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """Turn each pair of the last dimension by a right angle: `(a, b)` becomes `(-b, a)`."""
    pair_dim = -1 if interleaved else -2
    first, second = x.unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(pair_dim)
    return torch.stack([-second, first], dim=pair_dim).flatten(-2)


def apply_rotary_emb_torch(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """The rotation in plain torch, with its type promotion and with gradients for all three tensors.

    `cos` and `sin` have a row for each token: `[seqlen, rotary_dim / 2]` or `[batch, seqlen, rotary_dim / 2]`.
    """
    if (size := 2 * cos.shape[-1]) > x.shape[-1]:
        raise bad_shape("cos", cos, f"..., at most {x.shape[-1] // 2}")
    cos, sin = (torch.stack([each, each], -1 if interleaved else -2).flatten(-2).unsqueeze(-2) for each in (cos, sin))
    turning, rest = x.split([size, x.shape[-1] - size], dim=-1)
    return torch.cat([turning * cos + rotate_half(turning, interleaved) * sin, rest], dim=-1)


class RotaryEmbedding(torch.nn.Module):
    """Keeps the tables for `apply_rotary_emb_qkv_`, and extends them as sequences grow.

    The names that begin with an underscore are `flash_attn`'s, since model files override and read them.

    Args:
        dim: How many elements of a head are rotated.
        base: Pair `i` turns by `base ** (-2 * i / dim)` for each position.
        interleaved: As for `apply_rotary_emb`.
        scale_base: Makes it xPos, which scales queries up and keys down by their position over this number.
        pos_idx_in_fp32: Of earlier versions of `flash_attn`. It must be true.
    """

    inv_freq: Tensor
    scale: Tensor | None

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: torch.device | str | None = None,
        *,
        pos_idx_in_fp32: bool = True,
    ) -> None:
        super().__init__()
        need(dim > 0 and dim % 2 == 0, "dim", dim, "positive and even")
        need(pos_idx_in_fp32, "pos_idx_in_fp32", pos_idx_in_fp32, "True: positions are always float32")
        self.dim, self.base, self.interleaved, self.scale_base = dim, float(base), interleaved, scale_base
        self.pos_idx_in_fp32 = pos_idx_in_fp32
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        decays = None if scale_base is None else (self._even_elements(device) + 0.4 * dim) / (1.4 * dim)
        self.register_buffer("scale", decays, persistent=False)
        self._seq_len_cached = 0
        self._cos_cached: Tensor | None = None
        self._sin_cached: Tensor | None = None
        self._cos_k_cached: Tensor | None = None
        self._sin_k_cached: Tensor | None = None

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Rotate in place, and return `qkv`. With `kv`, the first argument is just the queries, and both are returned.

        A tensor `seqlen_offset` is not read on the host, so `max_seqlen` must say how long the tables are to be.
        """
        if max_seqlen is None and not isinstance(seqlen_offset, Tensor):
            max_seqlen = seqlen_offset + qkv.shape[1]
        if max_seqlen is not None:
            self._update_cos_sin_cache(max_seqlen, device=qkv.device, dtype=qkv.dtype)
        cos, sin, cos_k, sin_k = self._cos_cached, self._sin_cached, self._cos_k_cached, self._sin_k_cached
        if cos is None or sin is None:
            raise InvalidInputError("max_seqlen must be given in the first call if seqlen_offset is a tensor")
        if kv is None:
            return apply_rotary_emb_qkv_(qkv, cos, sin, cos_k, sin_k, self.interleaved, seqlen_offset, num_heads_q)
        keys, key_tables = _keys_of(kv), (cos, sin) if cos_k is None or sin_k is None else (cos_k, sin_k)
        new_keys = rotated(keys, *key_tables, self.interleaved, seqlen_offset)
        apply_rotary_emb(qkv, cos, sin, self.interleaved, True, seqlen_offset)
        keys.copy_(new_keys)
        return qkv, kv

    def _even_elements(self, device: torch.device | str | None) -> Tensor:
        return torch.arange(0, self.dim, 2, dtype=torch.float32, device=device)

    def _compute_inv_freq(self, device: torch.device | str | None = None) -> Tensor:
        return torch.pow(self.base, self._even_elements(device) / self.dim).reciprocal()

    def _update_cos_sin_cache(
        self, seqlen: int, device: torch.device | None = None, dtype: torch.dtype | None = None
    ) -> None:
        kept = self._cos_cached
        if kept is not None and seqlen <= self._seq_len_cached and (kept.device, kept.dtype) == (device, dtype):
            return
        # A model that was cast to 16 bits has rounded its buffer, which would turn far positions wrongly.
        frequencies = self.inv_freq if self.inv_freq.dtype == torch.float32 else self._compute_inv_freq(device)
        positions = torch.arange(seqlen, dtype=torch.float32, device=device)[:, None]
        angles = positions * frequencies.to(positions.device)
        tables = torch.stack([angles.cos(), angles.sin()])
        if self.scale is not None and self.scale_base is not None:
            decay = self.scale.to(positions) ** ((positions - seqlen // 2) / self.scale_base)
            self._cos_k_cached, self._sin_k_cached = (tables / decay).to(dtype=dtype).unbind()
            tables = tables * decay
        self._cos_cached, self._sin_cached = tables.to(dtype=dtype).unbind()
        self._seq_len_cached = seqlen
