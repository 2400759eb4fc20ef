"""`locate_tokens` and `kv_cache_append`, which find the slots of new tokens from their sequences' lengths."""
