"""Leaving a call that opreg's attention cannot express to the layer's own eager attention, and reporting that."""

import inspect
import sys
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from opreg.core.dtypes import dtype_name
from opreg.engines.transformers.attention import attend
from opreg.engines.transformers.options import INSTEAD_OF_A_MASK, eager_function, lacks
from opreg.engines.transformers.refusal import Refusal
from opreg.engines.transformers.separation import sequences_to_separate, with_own_temperature
from opreg.runtime.backends.selection import Explanation
from opreg.runtime.dispatch.state import state


def attend_or_eager(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None = None, **given: Any
) -> Any:
    cause = lacks(module, query, key, attention_mask, given)
    if cause is None:
        try:
            return attend(module, query, key, value, attention_mask, **given)
        except Refusal as refusal:  # by the mask's values
            cause = refusal.args[0]
    eager = eager_function(module)
    may_lack_mask = cause in INSTEAD_OF_A_MASK and _singles_out_eager(type(module))
    has_bounds = query.dim() == 4 and sequences_to_separate(module, query, key, attention_mask, given)[1] is not None
    if eager is None or may_lack_mask or has_bounds:  # eager would give another result
        raise Refusal(cause)
    _report(type(module), query.device, query.dtype, cause)
    if attention_mask is not None and attention_mask.dtype == torch.bool:
        attention_mask = torch.where(attention_mask, 0.0, torch.finfo(query.dtype).min).to(query.dtype)
    return eager(module, with_own_temperature(module, query, given), key, value, attention_mask, **given)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _singles_out_eager(layer: type) -> bool:
    return _names_eager(layer.__module__)


@cache
def _names_eager(python_module: str) -> bool:
    """Whether a model's code may tell eager from other implementations, and make another mask for it."""
    try:
        return '"eager"' in inspect.getsource(sys.modules[python_module]).replace("'", '"')
    except (OSError, TypeError):  # it has no source
        return True


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]  # so a compiled model reports it once
def _report(layer: type, device: torch.device, dtype: torch.dtype, cause: str) -> None:
    backend = f"eager {layer.__name__}"
    why = Explanation("attention", str(device), dtype_name(dtype), backend, {"opreg": f"has no {cause}"})
    state.served.setdefault((why.op, why.device, why.dtype, backend), why)
