"""What opreg has of `flash_attn.layers`."""
