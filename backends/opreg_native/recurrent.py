"""`causal_conv1d` and `gated_delta_rule` as calls of their kernels. Options that they leave unread were compiled in."""

from typing import Protocol

from torch import Tensor

from opreg import Call, StateBatch
from opreg.kit import TensorInfo

MOST_TOKENS = 2**30  # the kernels count them in 32 bits


class ConvKernel(Protocol):
    def __call__(
        self,
        out: Tensor,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        state: Tensor,
        slots: Tensor,
        cu_seqlens_q: Tensor | None,
        has_state: Tensor | None,
        save_slots: Tensor | None,
        mark: int,  # the address of `kit.skip_mark`
        threads: int = 1,  # of the CPU
        /,
    ) -> None: ...


class RuleKernel(Protocol):
    def __call__(
        self,
        out: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        log_decay: Tensor,
        beta: Tensor,
        a_log: Tensor | None,
        dt_bias: Tensor | None,
        sigmoid_beta: bool,
        scale: float | None,
        normalize: bool,
        state: Tensor,
        slots: Tensor,
        cu_seqlens_q: Tensor | None,
        has_state: Tensor | None,
        save_slots: Tensor | None,
        mark: int,  # the address of `kit.skip_mark`
        threads: int = 1,  # of the CPU
        workspace: Tensor | None = None,  # of a GPU's chunked prefill
        /,
    ) -> None: ...


def declines_count(rows: TensorInfo) -> str | None:
    return f"takes up to {MOST_TOKENS} tokens" if rows.shape[0] > MOST_TOKENS else None


def conv_defines(call: Call) -> dict[str, object]:
    dtypes = {"dtype": call.dtype, "state_dtype": call.state.dtype, "weight_dtype": call.weight.dtype}
    return dtypes | {"width": int(call.weight.shape[1]), "silu": call.activation is not None}


def rule_defines(call: Call) -> dict[str, object]:
    tensors = {name: call.arguments[name] for name in ("state", "log_decay", "beta", "a_log", "dt_bias")}
    dtypes = {f"{name}_dtype": tensor.dtype if tensor else "void" for name, tensor in tensors.items()}
    return dtypes | {
        "dtype": call.dtype,
        "key_size": int(call.key.shape[2]),
        "gates_channels": call.log_decay.ndim == 3,
    }


def causal_conv1d(
    plan: tuple[ConvKernel, int],
    x: Tensor,
    weight: Tensor,
    state: Tensor,
    batch: StateBatch,
    *,
    bias: Tensor | None = None,
    activation: str | None = "silu",
    out: Tensor | None = None,
) -> Tensor:
    kernel, mark = plan
    if out is None:
        out = x.new_empty(x.shape)
    kernel(out, x, weight, bias, state, batch.slots, batch.cu_seqlens_q, batch.has_state, batch.save_slots, mark)
    return out


def gated_delta_rule(
    plan: tuple[RuleKernel, int],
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
    kernel, mark = plan
    if out is None:
        out = value.new_empty(value.shape)
    gates = log_decay, beta, a_log, dt_bias, sigmoid_beta
    indices = batch.slots, batch.cu_seqlens_q, batch.has_state, batch.save_slots
    kernel(out, query, key, value, *gates, scale, normalize, state, *indices, mark)
    return out
