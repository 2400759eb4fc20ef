"""The functions of the `flash_attn` package, version 2, on opreg's operators. `opreg.flash_attn` is the public name."""
