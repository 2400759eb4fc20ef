"""FlashAttention 2 and 3 on opreg's operators. `opreg.flash_attn` and `opreg.flash_attn_interface` export them."""
