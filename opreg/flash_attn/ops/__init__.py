"""What opreg has of `flash_attn.ops`."""
