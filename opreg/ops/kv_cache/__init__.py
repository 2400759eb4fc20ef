"""Writing a paged KV cache: `kv_cache_write` and `rope_kv_write`."""
