"""What opreg has of `flash_attn.ops.triton`. Despite the name, these run on any backend."""
