"""Copying out of a paged cache: `kv_cache_read` and `copy_blocks`."""
