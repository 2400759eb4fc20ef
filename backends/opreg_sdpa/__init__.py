"""The attention kernels that come with torch, for the prefills that they serve exactly. They need no compiler."""

import torch

from opreg import kit, registry

OLDEST_SM, NEWEST_SM = 80, 121  # as torch's own dispatcher has them


def unavailable(device: torch.device) -> str | None:
    if device.type != "cuda":
        return None
    if absent := kit.missing_device(device):
        return absent
    if not OLDEST_SM <= kit.gpu_of(device).sm <= NEWEST_SM:
        return f"needs an NVIDIA GPU of sm_{OLDEST_SM} to sm_{NEWEST_SM}"
    has_kernels = torch.backends.cuda.is_flash_attention_available() and torch.backends.cudnn.is_available()
    return None if has_kernels else "needs a build of torch with FlashAttention and cuDNN, such as PyPI's for Linux"


registry.add_backend("sdpa", rank=60, unavailable=unavailable)
kit.import_modules(__name__)
