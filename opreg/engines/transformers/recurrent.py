"""Running the delta rule and its convolution on opreg's operators, in Qwen3.5, Kimi Linear and their kin.

Their layers call a few functions of their own file, which all of these families have in common. Each is wrapped.
Outside the call of a switched model, or where a gradient is needed, the wrapper calls the function itself.
"""

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from opreg.engines.transformers import scope
from opreg.engines.transformers.layers import DECLINED
from opreg.engines.transformers.packing import Packing
from opreg.ops.recurrent.batch import StateBatch
from opreg.runtime.operators import causal_conv1d, gated_delta_rule

ACTIVATIONS: dict[str | None, Any] = {"silu": "silu", "swish": "silu", None: None}
CHUNKED_RULES = ("torch_chunk_gated_delta_rule", "chunk_kimi_delta_attention")


def _batch(packing: Packing | None, rows: int, length: int, device: torch.device) -> StateBatch:
    """Each sequence has the slot of its number."""
    if packing is not None and packing.sequences.cu_seqlens is not None:
        bounds = packing.sequences.cu_seqlens.to(device)
        return StateBatch(torch.arange(len(bounds) - 1, device=device), bounds)
    slots = torch.arange(rows + 1, device=device)
    return StateBatch(slots[:-1], None if length == 1 else slots * length)


def _convolve(
    x: Tensor, weight: Tensor, state: Tensor, batch: StateBatch, bias: Tensor | None, activation: str | None
) -> Tensor:
    """`x` and the result are [B, C, T]."""
    y = causal_conv1d(x.mT.flatten(0, 1), weight, state, batch, bias=bias, activation=ACTIVATIONS[activation])
    return y.view(x.mT.shape).mT


def _conv_from_zeros(
    packing: Packing | None,
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **others: Any,
) -> Tensor | None:
    if dilation != 1 or activation not in ACTIVATIONS or (packing is None and others.get("seq_idx") is not None):
        return None
    rows, channels, given = hidden_states.shape
    length = given if packing is None else packing.sequences.restarts.shape[1]  # a cache pads a short prompt with zeros
    batch = _batch(packing, rows, length, weight.device)
    state = hidden_states.new_zeros(len(batch.slots), channels, weight.shape[1] - 1)
    y = _convolve(hidden_states[..., given - length :], weight, state, batch, bias, activation)
    return y if length == given else pad(y, (given - length, 0))


def _conv_on_state(
    packing: Packing | None,
    hidden_states: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
) -> Tensor | None:
    """transformers keeps one input more than the convolution reads."""
    rows, _, length = hidden_states.shape
    if length != 1 or conv_state.shape[2] != weight.shape[1] or activation not in ACTIVATIONS:
        return None
    conv_state[..., 0] = conv_state[..., 1]
    return _convolve(hidden_states, weight, conv_state[..., 1:], _batch(None, rows, 1, weight.device), bias, activation)


def _rule(
    packing: Packing | None,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, Tensor | None] | None:
    """transformers' states are [B, H, Dk, Dv]. Ours go there as transposed views, and its caches keep their strides."""
    rows, length, heads, value_size = value.shape
    if packing is not None and (rows, length) != packing.sequences.restarts.shape:
        return None
    batch = _batch(packing, rows, length, value.device)
    if initial_state is None or packing is not None:  # a packed call's cache is empty
        state = value.new_zeros(len(batch.slots), heads, value_size, key.shape[3], dtype=torch.float32)
    else:
        state = initial_state.mT.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    q, k, v, log_decay, beta = (each.flatten(0, 1) for each in (query, key, value, g, beta))
    out = gated_delta_rule(q, k, v, log_decay, beta, state, batch, normalize=use_qk_l2norm_in_kernel)
    if output_final_state and batch.cu_seqlens_q is not None and packing is not None:  # of each row's last sequence
        state = state[torch.searchsorted(batch.cu_seqlens_q, torch.arange(1, rows + 1, device=v.device) * length) - 1]
    return out.view(value.shape), state.mT if output_final_state else None


OURS: dict[str, Callable[..., Any]] = {
    "causal_conv1d_fn": _conv_from_zeros,
    "causal_conv1d_update": _conv_on_state,
    **dict.fromkeys((*CHUNKED_RULES, "torch_recurrent_gated_delta_rule", "recurrent_kimi_delta_attention"), _rule),
}


def wrap_functions(model_class: type) -> None:
    """Those of the files of transformers in which it and its bases are defined."""
    for base in model_class.__mro__:
        file = sys.modules.get(base.__module__)
        names = vars(file) if base.__module__.startswith("transformers.models.") else {}
        for name in OURS.keys() & names.keys() if names.keys() & CHUNKED_RULES else ():
            # A function that the Hub's kernels may replace is a module, which pickle needs to find under its name.
            owner, attribute = (names[name], "forward") if isinstance(names[name], nn.Module) else (file, name)
            if not hasattr(theirs := getattr(owner, attribute), "opreg_function"):
                setattr(owner, attribute, _wrapped(theirs, OURS[name]))


def _wrapped(theirs: Callable[..., Any], ours: Callable[..., Any]) -> Callable[..., Any]:
    """`ours` returns None for a call that it leaves to `theirs`."""

    @wraps(theirs)
    def function(*args: Any, **keywords: Any) -> Any:
        call, result = scope.current(), None
        tensors = [each for each in (*args, *keywords.values()) if isinstance(each, Tensor)]
        needs_gradient = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
        if call is not None and call.is_opreg and not needs_gradient and tensors[0].numel():
            with suppress(*DECLINED):
                result = ours(call.packing, *args, **keywords)
            if result is not None and call.packing is not None:
                call.packing.recurrent_calls_due -= 1
        return theirs(*args, **keywords) if result is None else result

    function.opreg_function = ours  # type: ignore[attr-defined]
    return function
