"""Which calls torch must see, because it records or transforms them."""

from collections.abc import Iterable

import torch
from torch import Tensor

from opreg.core.validation import is_plain


def must_see(tensors: Iterable[Tensor]) -> bool:
    """This may depend only on what `metadata.read` puts into a call's kind."""
    return any(not is_plain(tensor) or (tensor.requires_grad and torch.is_grad_enabled()) for tensor in tensors)
