"""The attention functions, under the name of the module that defines them in `flash_attn`."""

from opreg.flash_attn import *  # noqa: F403
