"""The kernels of `attention` and `paged_attention`. Each module has its `declines`, `defines` and `prepare`."""
