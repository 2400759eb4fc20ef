"""MLA's cache writes, as writes of one head to the two parts of the cache's rows."""

from torch import Tensor

from opreg_torch.claims import implement
from opreg_torch.kv_cache import Scale, kv_cache_write
from opreg_torch.norm import rms_norm
from opreg_torch.rope import angles, rotate


@implement("mla_cache_write", features=["strided", "float8_cache"])
def mla_cache_write(
    latent: Tensor, key_pe: Tensor, cache: Tensor, slot_mapping: Tensor, *, scale: Scale = None
) -> None:
    latents, keys = cache[:, :, None].split_with_sizes([latent.shape[1], key_pe.shape[1]], dim=-1)
    kv_cache_write(latent[:, None], key_pe[:, None], latents, keys, slot_mapping, k_scale=scale, v_scale=scale)


@implement("rope_mla_write", features=["strided", "float8_cache"])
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
    scale: Scale = None,
) -> None:
    cos_sin, key = angles(positions, cos_sin_cache), key_pe[:, None].clone()
    for heads in (query_pe, key):
        rotate(heads, cos_sin, is_neox, out=heads)
    latent = latent if norm is None else rms_norm(latent, norm, eps)
    mla_cache_write(latent, key[:, 0], cache, slot_mapping, scale=scale)
