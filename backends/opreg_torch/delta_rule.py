"""`gated_delta_rule`, a chunk of tokens at a time. No shape depends on an index's value.

A chunk ends with its sequence, at a token whose state is saved, or when it is full. Only the CPU counts the chunks.
Elsewhere, counting would wait for the device, so the loop runs for as many as the shapes allow.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from opreg import StateBatch
from opreg.kit import Sequences, store_states
from opreg_reference.recurrent import gates, unit
from opreg_torch.claims import implement
from opreg_torch.softmax import product

CHUNK = 64
CHANNEL_GATED_CHUNK = 16  # each pair of its tokens has a decay for each channel


class Tokens(NamedTuple):
    """In float32, and with a query and a key for each value head."""

    query: Tensor
    key: Tensor
    value: Tensor
    log_decay: Tensor
    beta: Tensor


@implement("gated_delta_rule", features=["strided"])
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
    a_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    sigmoid_beta: bool = False,
) -> Tensor:
    count, heads, _ = value.shape
    if not count:
        return value.new_empty(value.shape)
    q, k = (unit(x.float()) if normalize else x.float() for x in (query, key))
    q = q * (key.shape[2] ** -0.5 if scale is None else scale)
    q, k = (x.repeat_interleave(heads // key.shape[1], dim=1) for x in (q, k))
    log_decay, beta = gates(log_decay.float(), beta.float(), a_log, dt_bias, sigmoid_beta)
    tokens = Tokens(q, k, value.float(), log_decay, beta[..., None])
    own = Sequences.of(batch, count, len(state)).of_tokens(count)
    if batch.cu_seqlens_q is None:
        first = state[own.slots].float().where(own.resumes[:, None, None, None], 0)
        out, last = _advance(first.flatten(0, 1), Tokens(*(x.flatten(0, 1)[:, None] for x in tokens)))
        store_states(state, own.targets(batch), last.view(first.shape))
        return own.filled(out.view(value.shape).to(value.dtype))
    return own.filled(_in_chunks(tokens, state, batch, own).to(value.dtype))


def _in_chunks(tokens: Tokens, pool: Tensor, batch: StateBatch, own: Sequences) -> Tensor:
    count, device = len(tokens.value), pool.device
    size = min(CHUNK if tokens.log_decay.shape[2] == 1 else CHANNEL_GATED_CHUNK, count)
    targets, after = own.targets(batch), torch.arange(1, count + 1, device=device)
    ends_chunk = (after == own.ends) | ((after - own.begins) % size == 0) | (targets >= 0)
    most = count if batch.save_slots is not None else min(count, count // size + len(batch.slots) + 1)
    chunks = int(ends_chunk.sum()) if device.type == "cpu" else most
    begins = torch.searchsorted(ends_chunk.cumsum(dim=0) - ends_chunk.long(), torch.arange(chunks + 1, device=device))

    out = tokens.value.new_empty(count + 1, *tokens.value.shape[1:])  # the last row takes what is not in a chunk
    state, offsets = pool.new_zeros(pool.shape[1:], dtype=torch.float32), torch.arange(size, device=device)
    for begin, end in zip(begins[:-1, None], begins[1:, None], strict=True):
        rows, is_real = (begin + offsets).clamp(max=count - 1), begin + offsets < end
        first = rows[:1]
        state = pool[own.slots[first]][0].float().where(own.resumes[first], 0).where(own.begins[first] == begin, state)
        chunk = Tokens(*(x[rows].where(is_real[:, None, None], 0).transpose(0, 1) for x in tokens))
        result, state = _advance(state, chunk)
        out.index_copy_(0, rows.where(is_real, count), result.transpose(0, 1))
        store_states(pool, targets[end - 1].where(begin < end, -1), state[None])
    return out[:count]


def _advance(state: Tensor, chunk: Tokens) -> tuple[Tensor, Tensor]:
    """The results of a chunk `[heads, tokens, size]`, and the state `[heads, Dv, Dk]` after it.

    Token i adds `u_i k_iᵀ` to the state. Each `u_i` depends on the earlier ones, so they solve a triangular system.
    """
    q, k, v, log_decay, beta = chunk
    tokens = torch.arange(q.shape[-2], device=q.device)
    # [head, i, j, channel], from token j to token i. A difference of sums would lose weak decays after a strong one.
    between = log_decay[..., None, :].where((tokens[:, None] > tokens)[..., None], 0).cumsum(dim=-3).exp()
    from_start = log_decay.cumsum(dim=-2).exp()

    def on_keys(rows: Tensor) -> Tensor:
        if log_decay.shape[-1] == 1:
            return (product(rows, k.mT) * between[..., 0]).tril()
        return (rows[..., None, :] * k[..., None, :, :] * between).sum(dim=-1).tril()

    updates = beta * (v - product(k * from_start, state.mT))
    if len(tokens) > 1:
        updates = torch.linalg.solve_triangular(beta * on_keys(k), updates, upper=False, unitriangular=True)
    out = product(q * from_start, state.mT) + product(on_keys(q), updates)
    return out, product(updates.mT, k * between[..., -1, :, :]).addcmul_(state, from_start[..., -1:, :])
