"""`gated_delta_rule`. FLA's kernels know no pool and trust their bounds, so they get copies of the states."""

from collections.abc import Callable
from functools import partial
from importlib import import_module

import torch
from torch import Tensor

from opreg import Call, StateBatch, registry
from opreg.kit import Sequences, store_states
from opreg_reference.recurrent import gates

Kernel = Callable[..., tuple[Tensor, Tensor]]

KEY_SIZES = (32, 64, 96, 128, 256)
CHUNK = 32  # with FLA's usual 64, a chunk of equal keys is beyond the operator's bound in bfloat16
MOST_ELEMENTS = 2**31 - 1
STRONGEST_DECAY = -30.0  # FLA subtracts sums of a chunk's decays, in which a stronger one would drown the weak ones


def declines(call: Call) -> str | None:
    (tokens, heads, value_size), key_size = call.value.shape, call.key.shape[2]
    if call.batch.save_slots:
        return "gives only each sequence's last state, so takes no save_slots"
    if key_size not in KEY_SIZES or value_size % 8:
        return f"takes keys of a size in {KEY_SIZES}, and values of a multiple of 8"
    if tokens * heads * max(key_size, value_size) > MOST_ELEMENTS:
        return f"takes up to {MOST_ELEMENTS} elements"
    return None


def prepare(call: Call) -> Kernel:
    """The kernel, which takes the arguments of `chunk_gated_delta_rule`."""
    by_channel = call.log_decay.ndim == 3
    if call.batch.cu_seqlens_q:
        name = "chunk_kda" if by_channel else "chunk_gated_delta_rule"
        # Without `use_graph`, FLA reads the bounds on the host.
        return partial(getattr(import_module("fla.ops"), name), chunk_size=CHUNK, use_graph=True)
    recurrent: Kernel = import_module("fla.ops").fused_recurrent_gated_delta_rule
    return (lambda g, **others: recurrent(gk=g, **others)) if by_channel else recurrent


@registry.implement(
    "gated_delta_rule",
    backend="fla",
    devices=["cuda"],
    dtypes=[torch.float16, torch.bfloat16],  # its products of float32 have only 10 bits
    features=["strided"],
    graph_safe=True,
    symbolic=True,
    declines=declines,
    prepare=prepare,
)
def gated_delta_rule(
    kernel: Kernel,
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
    a_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    sigmoid_beta: bool = False,
) -> Tensor:
    if not len(value) or not len(batch.slots):
        return value.new_zeros(value.shape)
    sequences = Sequences.of(batch, len(value), len(state))
    begins, ends, slots, is_live, resumes, _ = (field[:-1] for field in sequences)
    decays, beta = gates(log_decay.float(), beta.float(), a_log, dt_bias, sigmoid_beta)
    rows = {"q": query, "k": key, "v": value, "g": decays.view_as(log_decay).clamp(min=STRONGEST_DECAY), "beta": beta}
    out, last = kernel(
        **{name: each.contiguous()[None] for name, each in rows.items()},
        scale=scale,
        initial_state=state[slots].float().where(resumes[:, None, None, None], 0).contiguous(),
        output_final_state=True,
        use_qk_l2norm_in_kernel=normalize,
        state_v_first=True,
        cu_seqlens=sequences.begins,
    )
    store_states(state, slots.where(is_live & (begins < ends), -1), last)
    return sequences.of_tokens(len(value)).filled(out[0])
