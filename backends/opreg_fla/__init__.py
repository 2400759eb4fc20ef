"""flash-linear-attention's Triton kernels behind opreg's contract, for NVIDIA and AMD GPUs."""

from importlib import metadata
from importlib.util import find_spec

import torch

from opreg import kit, registry


def unavailable(device: torch.device) -> str | None:
    if not find_spec("fla"):
        return 'flash-linear-attention is not installed: run `pip install "opreg[fla]"`'
    if absent := kit.missing_device(device):
        return absent
    return "needs an AMD GPU, or an NVIDIA GPU of sm_80 or later" if 0 < kit.gpu_of(device).sm < 80 else None


registry.add_backend("fla", rank=25, unavailable=unavailable, version=lambda: metadata.version("fla-core"))
kit.import_modules(__name__)
