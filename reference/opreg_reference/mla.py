"""Writing the cache of DeepSeek's multi-head latent attention (MLA). A row is the latent, then the rotary key."""

from torch import Tensor

from opreg_reference.kv_cache import kv_cache_write
from opreg_reference.norm import rms_norm
from opreg_reference.rope import rope


def mla_cache_write(
    latent: Tensor, key_pe: Tensor, cache: Tensor, slot_mapping: Tensor, *, scale: float | Tensor | None = None
) -> None:
    """Store each token's latent and rotary key, side by side, at its slot of a paged MLA cache.

    Args:
        latent: `[T, L]`, the compressed keys and values. `L` is 512 in DeepSeek-V3.
        key_pe: `[T, R]`, the rotated part of the key, which all heads share. `R` is 64 there.
        cache: `[blocks, block_size, L + R]`, in the latent's dtype, `float8_e4m3fn` or `float8_e5m2`.
        slot_mapping: As for `kv_cache_write`.
        scale: Only for float8, which stores `row / scale`, clamped to its finite range. A positive number, or a
            float32 tensor of one. The default is 1.

    Examples:
        >>> import torch, opreg
        >>> cache = torch.zeros(1, 2, 3)  # one block of two tokens
        >>> opreg.mla_cache_write(torch.tensor([[1.0, 2.0]]), torch.tensor([[3.0]]), cache, torch.tensor([1]))
        >>> cache.tolist()
        [[[0.0, 0.0, 0.0], [1.0, 2.0, 3.0]]]
    """
    caches = cache[:, :, None, : latent.shape[1]], cache[:, :, None, latent.shape[1] :]
    kv_cache_write(latent[:, None], key_pe[:, None], *caches, slot_mapping, k_scale=scale, v_scale=scale)


def rope_mla_write(
    positions: Tensor,
    query_pe: Tensor,
    latent: Tensor,
    key_pe: Tensor,
    cos_sin_cache: Tensor,
    cache: Tensor,
    slot_mapping: Tensor,
    *,
    is_neox: bool = False,
    norm: Tensor | None = None,
    eps: float = 1e-6,
    scale: float | Tensor | None = None,
) -> None:
    """Do all that comes before latent attention in one launch: the latent's RMSNorm, RoPE, and the cache write.

    `query_pe` is rotated in place. The other results go only to the cache, so `latent` and `key_pe` stay as they were.

    Args:
        positions: Integers `[T]`.
        query_pe: `[T, H, R]`, the part of each query head that rotates. A padding token's is rotated too.
        latent: `[T, L]`.
        key_pe: `[T, R]`, not yet rotated.
        cos_sin_cache: As for `rope`.
        cache: As for `mla_cache_write`.
        slot_mapping: As for `kv_cache_write`.
        is_neox: As for `rope`. DeepSeek pairs adjacent elements.
        norm: The latent's RMSNorm weights `[L]`, in float32 or its dtype; or None for no norm.
        eps: Added to the latent's mean square.
        scale: As for `mla_cache_write`.

    Examples:
        >>> import torch, opreg
        >>> table = torch.tensor([[1.0, 0.0], [0.0, 1.0]])  # position 1 turns a quarter of a circle
        >>> query_pe, latent, key_pe = torch.tensor([[[1.0, 2.0]]]), torch.tensor([[7.0]]), torch.tensor([[3.0, 4.0]])
        >>> cache, at = torch.zeros(1, 2, 3), torch.tensor([1])  # `at` is the token's position, and its slot
        >>> opreg.rope_mla_write(at, query_pe, latent, key_pe, table, cache, at)
        >>> query_pe.flatten().tolist(), cache[0, 1].tolist()
        ([-2.0, 1.0], [7.0, -4.0, 3.0])
    """
    rope(positions, query_pe, None, key_pe.shape[1], cos_sin_cache, is_neox, inplace=True)
    rotated, _ = rope(positions, key_pe, None, key_pe.shape[1], cos_sin_cache, is_neox)
    mla_cache_write(latent if norm is None else rms_norm(latent, norm, eps), rotated, cache, slot_mapping, scale=scale)
