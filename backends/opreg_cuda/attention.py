"""`attention` and `paged_attention`. The first variant that does not decline a call serves it."""

import torch

from opreg_cuda import claims
from opreg_cuda.variants import decode, general, hopper, latent
from opreg_native import attention, masked_attention

HALVES = [torch.float16, torch.bfloat16]
DTYPES = {"attention": HALVES, "paged_attention": [*HALVES, attention.FLOAT8_QUERY]}
FEATURES = ["strided", "float8_cache"]
VARIANTS = {
    "decode": (decode, attention, FEATURES),
    "hopper": (hopper, masked_attention, [*FEATURES, "value_size"]),
    "latent": (latent, masked_attention, [*FEATURES, "value_size"]),
    "general": (general, masked_attention, [*FEATURES, "value_size"]),
}

for name, (variant, functions, features) in VARIANTS.items():
    for op, dtypes in DTYPES.items():
        claims.implement(
            op,
            variant=name,
            dtypes=dtypes,
            features=features,
            declines=variant.declines,
            prepare=variant.prepare,
        )(getattr(functions, op))
