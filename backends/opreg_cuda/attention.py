"""`attention` and `paged_attention`. The first variant that does not decline a call serves it."""

import torch

from opreg_cuda import claims
from opreg_cuda.variants import decode, general, hopper, latent
from opreg_native import attention

HALVES = [torch.float16, torch.bfloat16]
DTYPES = {"attention": HALVES, "paged_attention": [*HALVES, attention.FLOAT8_QUERY]}
FEATURES = ["strided", "float8_cache"]
VARIANTS = {
    "decode": (decode, FEATURES),
    "hopper": (hopper, [*FEATURES, "value_size"]),
    "latent": (latent, [*FEATURES, "value_size"]),
    "general": (general, [*FEATURES, "value_size"]),
}

for name, (variant, features) in VARIANTS.items():
    for op, dtypes in DTYPES.items():
        claims.implement(
            op,
            variant=name,
            dtypes=dtypes,
            features=features,
            declines=variant.declines,
            prepare=variant.prepare,
        )(getattr(attention, op))
