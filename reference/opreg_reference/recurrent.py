"""The two steps of a recurrent layer, one token at a time and in float64."""

from collections.abc import Callable
from typing import Literal, Protocol

import torch
from torch import Tensor
from torch.nn import functional

NORM_EPS = 1e-6


class StateBatch(Protocol):
    @property
    def slots(self) -> Tensor: ...
    @property
    def cu_seqlens_q(self) -> Tensor | None: ...
    @property
    def has_state(self) -> Tensor | None: ...
    @property
    def save_slots(self) -> Tensor | None: ...


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    state: Tensor,
    batch: StateBatch,
    *,
    bias: Tensor | None = None,
    activation: Literal["silu"] | None = "silu",
    out: Tensor | None = None,
) -> Tensor:
    """Convolve each channel with its own weights, over a token and the `W - 1` before it.

    Args:
        x: `[T, C]`, the batch's tokens.
        weight: `[C, W]`, in float32 or the dtype of `x`. The last column is the token's own.
        state: `[slots, C, W - 1]`, in float32 or the dtype of `x`: each sequence's latest inputs, the oldest first.
            It is updated in place.
        batch: Where each sequence's tokens and state lie.
        bias: `[C]`, in float32 or the dtype of `x`.
        activation: "silu", or None.
        out: Write the result here.

    Returns:
        `[T, C]`, like `x`. Padding gives 0.

    Examples:
        >>> import torch, opreg
        >>> x, weight, state = torch.tensor([[1.0], [2.0]]), torch.tensor([[10.0, 1.0]]), torch.full((1, 1, 1), 3.0)
        >>> batch = opreg.StateBatch(torch.tensor([0]), torch.tensor([0, 2]))
        >>> opreg.causal_conv1d(x, weight, state, batch, activation=None).tolist(), state.tolist()
        ([[31.0], [12.0]], [[[2.0]]])
    """

    def step(earlier: Tensor, t: int) -> tuple[Tensor, Tensor]:
        window = torch.cat([earlier, x[t, :, None].double()], dim=1)
        y = (window * weight).sum(dim=1) + (0 if bias is None else bias)
        return window[:, 1:], functional.silu(y) if activation else y

    return _recur(step, x, state, batch, out)


def gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    state: Tensor,
    batch: StateBatch,
    *,
    scale: float | None = None,
    normalize: bool = True,
    out: Tensor | None = None,
    a_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    sigmoid_beta: bool = False,
) -> Tensor:
    """Linear attention on a state that decays, and in which each token corrects the value that its key recalls.

    For each token and value head: `S *= exp(log_decay)`, `S += beta * (v - S k) kᵀ`, and `o = scale * S q`.

    Args:
        query: `[T, Hk, Dk]`.
        key: `[T, Hk, Dk]`.
        value: `[T, Hv, Dv]`. Consecutive value heads share a key head.
        log_decay: `[T, Hv]`, or `[T, Hv, Dk]` for a gate on each channel (KDA). At most 0. Like `beta`, `a_log` and
            `dt_bias`, it is float32 or of the query's dtype.
        beta: `[T, Hv]`.
        state: `[slots, Hv, Dv, Dk]`, in float32 or the query's dtype. It is updated in place.
        batch: Where each sequence's tokens and state lie.
        scale: By default, `Dk ** -0.5`.
        normalize: First divide `q` and `k` by `sqrt(sum of squares + 1e-6)`.
        out: Write the result here.
        a_log: `[Hv]`. With it, `log_decay` is a projection's output `a`, and stands for
            `-exp(a_log) * softplus(a + dt_bias)`.
        dt_bias: Shaped like one token of `log_decay`. It needs `a_log`.
        sigmoid_beta: `beta` is a projection's output, and stands for its sigmoid.

    Returns:
        `[T, Hv, Dv]`, like `value`. Padding gives 0.

    Examples:
        >>> import torch, opreg
        >>> key, value = torch.ones(2, 1, 1), torch.tensor([[[4.0]], [[8.0]]])
        >>> log_decay, beta, state = torch.zeros(2, 1), torch.full((2, 1), 0.5), torch.zeros(1, 1, 1, 1)
        >>> batch = opreg.StateBatch(torch.tensor([0]), torch.tensor([0, 2]))
        >>> opreg.gated_delta_rule(key, key, value, log_decay, beta, state, batch, normalize=False).tolist()
        [[[2.0]], [[5.0]]]
    """
    group, factor = value.shape[1] // key.shape[1], key.shape[2] ** -0.5 if scale is None else scale
    q, k = (unit(x.double()) if normalize else x.double() for x in (query, key))
    q, k = (x.repeat_interleave(group, dim=1)[:, :, None] for x in (q, k))
    log_decay, beta = gates(log_decay.double(), beta.double(), a_log, dt_bias, sigmoid_beta)

    def step(s: Tensor, t: int) -> tuple[Tensor, Tensor]:
        s = s * log_decay[t, :, None].exp()
        s = s + (beta[t, :, None] * (value[t] - (s * k[t]).sum(dim=-1)))[..., None] * k[t]
        return s, factor * (s * q[t]).sum(dim=-1)

    return _recur(step, value, state, batch, out)


def unit(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(dim=-1, keepdim=True) + NORM_EPS)


def gates(
    log_decay: Tensor, beta: Tensor, a_log: Tensor | None, dt_bias: Tensor | None, sigmoid_beta: bool
) -> tuple[Tensor, Tensor]:
    """The logarithm of the decay, `[T, Hv, 1 or Dk]`, and beta. Each keeps its dtype."""
    if dt_bias is not None:
        log_decay = log_decay + dt_bias
    if log_decay.dim() == 2:
        log_decay = log_decay[..., None]
    if a_log is not None:
        log_decay = -a_log.to(log_decay.dtype).exp()[:, None] * functional.softplus(log_decay)
    return log_decay, beta.sigmoid() if sigmoid_beta else beta


def _recur(
    step: Callable[[Tensor, int], tuple[Tensor, Tensor]],
    like: Tensor,
    pool: Tensor,
    batch: StateBatch,
    out: Tensor | None,
) -> Tensor:
    """`step` takes a state and a token's number, and returns the next state and the token's row of the result."""
    result, slots = like.new_zeros(like.shape), batch.slots.tolist()
    bounds = range(len(slots) + 1) if batch.cu_seqlens_q is None else batch.cu_seqlens_q.tolist()
    saves = None if batch.save_slots is None else batch.save_slots.tolist()
    for number, slot in enumerate(slots):
        begin, end = bounds[number], bounds[number + 1]
        if not 0 <= slot < len(pool):
            result[begin:end] = 0 if slot < 0 else torch.nan
            continue
        state = pool[slot].double()
        if batch.has_state is not None and not batch.has_state[number]:
            state = torch.zeros_like(state)
        for t in range(begin, end):
            state, result[t] = step(state, t)
            target = saves[t] if saves is not None else slot if t == end - 1 else -1
            if 0 <= target < len(pool):
                pool[target] = state
    return result if out is None else out.copy_(result)
