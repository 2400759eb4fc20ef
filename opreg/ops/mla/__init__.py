"""Writing the cache of latent attention (MLA): `mla_cache_write` and `rope_mla_write`."""
