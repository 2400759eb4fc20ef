"""The functions of FlashAttention-3. `opreg.flash_attn_interface` is the public name."""
