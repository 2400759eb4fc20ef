"""`causal_conv1d` and `gated_delta_rule`."""

import torch

import opreg_reference
from opreg.core.call import LONGEST_DECODE, Call, Phase
from opreg.core.spec import Arguments, OpSpec, Tolerance, two_roundings
from opreg.core.validation import FLOAT32, need, need_dtype, need_shape
from opreg.ops.recurrent import indices
from opreg.ops.recurrent.batch import StateBatch
from opreg.ops.recurrent.cases import conv, delta_rule


def _need(call: Call, name: str, *shape: int | str, may_be_float32: bool = False) -> None:
    if tensor := call.arguments[name]:
        need_dtype(name, tensor, call.dtype, *[torch.float32] * may_be_float32)
        need_shape(name, tensor, *shape)


def _validate_pool(call: Call, tokens: int, *shape: int) -> None:
    _need(call, "state", "slots", *shape, may_be_float32=True)
    need(call.state.shape[0] > 0, "state", call.state, "of at least one slot")
    indices.validate_batch(call, tokens)


def _phase(call: Call) -> Phase:
    """A `StateBatch` has no hints, so the sequences' mean length decides."""
    tokens = (call.arguments.get("x") or call.query).shape[0]
    return "decode" if tokens <= LONGEST_DECODE * call.batch.slots.shape[0] else "prefill"


def _validate_conv(call: Call) -> None:
    need_shape("x", call.x, "T", "C")
    tokens, channels = call.x.shape
    _need(call, "weight", channels, "W", may_be_float32=True)
    need(call.weight.numel() > 0, "weight", call.weight, "non-empty")
    _need(call, "bias", channels, may_be_float32=True)
    _need(call, "out", tokens, channels)
    _validate_pool(call, tokens, channels, call.weight.shape[1] - 1)


CAUSAL_CONV1D = OpSpec(
    "causal_conv1d",
    opreg_reference.causal_conv1d,
    primary="x",
    cases=conv.CASES,
    validate=_validate_conv,
    check_indices=lambda x, state, batch, **_: indices.check_batch(x, state, batch),
    skips=lambda x, state, batch, **_: indices.lost_states(x, state, batch),
    writes=("state",),
    caches=("state",),
    tolerance=lambda call, output: Tolerance(same_bits=True) if output == "state" else two_roundings(call, output),
    phase=_phase,
    workload=conv.workload,
    compact=indices.with_touched_states,
    allocate=lambda x, **_: x.new_empty(x.shape),
    head_dims=lambda arguments: {"x": 1, "weight": 0, "state": 1, "bias": 0, "out": 1},
    bundles={"batch": StateBatch},
    symbolic=True,
)


def _validate_rule(call: Call) -> None:
    need_shape("query", call.query, "T", "Hk", "Dk")
    tokens, key_heads, key_size = call.query.shape
    _need(call, "key", tokens, key_heads, key_size)
    _need(call, "value", tokens, "Hv", "Dv")
    _, heads, value_size = call.value.shape
    for name in ("key", "value"):
        rows = call.arguments[name]
        need(all(size > 0 for size in rows.shape[1:]), name, rows, "of at least one head and one element")
    need(heads % key_heads == 0, "value", call.value, "of a multiple of the key's {} heads", key_heads)
    gate = (heads, key_size) if call.log_decay.ndim > 2 else (heads,)
    _need(call, "log_decay", tokens, *gate, may_be_float32=True)
    _need(call, "beta", tokens, heads, may_be_float32=True)
    _need(call, "a_log", heads, may_be_float32=True)
    _need(call, "dt_bias", *gate, may_be_float32=True)
    need(call.a_log or not call.dt_bias, "dt_bias", call.dt_bias, "None without a_log")
    need(call.scale is None or abs(call.scale) <= FLOAT32.max, "scale", call.scale, "a finite float32")
    _need(call, "out", tokens, heads, value_size)
    _validate_pool(call, tokens, heads, value_size, key_size)


def _rule_tolerance(call: Call, output: str) -> Tolerance:
    """A chunked prefill rounds its updates to the dtype. If a chunk's 64 keys are equal, all those errors add up."""
    return Tolerance(rtol=max(8 * torch.finfo(call.dtype).eps, 1e-4))


def _rule_head_dims(arguments: Arguments) -> dict[str, int]:
    return dict.fromkeys(("query", "key", "value", "log_decay", "beta", "state", "out"), 1) | {"a_log": 0, "dt_bias": 0}


GATED_DELTA_RULE = OpSpec(
    "gated_delta_rule",
    opreg_reference.gated_delta_rule,
    primary="query",
    cases=delta_rule.CASES,
    validate=_validate_rule,
    check_indices=lambda query, state, batch, **_: indices.check_batch(query, state, batch),
    skips=lambda query, state, batch, **_: indices.lost_states(query, state, batch),
    writes=("state",),
    caches=("state",),
    tolerance=_rule_tolerance,
    phase=_phase,
    workload=delta_rule.workload,
    compact=indices.with_touched_states,
    allocate=lambda value, **_: value.new_empty(value.shape),
    head_dims=_rule_head_dims,
    bundles={"batch": StateBatch},
    symbolic=True,
)
