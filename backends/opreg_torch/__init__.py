"""Vectorised torch: every operator on every device, with no compiler."""

import torch

from opreg import kit, registry

registry.add_backend("torch", rank=100, version=lambda: torch.__version__)
kit.import_modules(__name__)
