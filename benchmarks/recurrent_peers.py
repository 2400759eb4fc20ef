"""The peers' convolutions and delta rules. A peer is as in `benchmarks.peers`."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from types import SimpleNamespace

import torch
from torch import Tensor

from benchmarks.peers import Peer, sglang_kernel, vllm_ops
from opreg.tuning.timing import Thunk

VLLMS_FLA, VLLMS_CONV = (
    "vllm.third_party.flash_linear_attention.ops",
    "vllm.model_executor.layers.mamba.ops.causal_conv1d",
)
VLLMS_TILE = 8  # tokens of its convolution's prefill


def vllm_conv(op: str, a: SimpleNamespace) -> Thunk:
    module, slots, bounds = import_module(VLLMS_CONV), a.batch.slots, a.batch.cu_seqlens_q
    if bounds is None:
        options = {"conv_state_indices": slots, "out": torch.empty_like(a.x)}
        return partial(module.causal_conv1d_update, a.x, a.state, a.weight, None, "silu", **options)
    tiles = [
        (number, i) for number, length in enumerate(bounds.diff().tolist()) for i in range(-(-length // VLLMS_TILE))
    ]
    owners, offsets = bounds.new_tensor(tiles).T.contiguous()
    places = {"batch_ptr": owners, "token_chunk_offset_ptr": offsets}
    plan = {"tot": len(tiles), "mlist": None, "mlist_len": len(tiles), "offsetlist": None} | places
    metadata, has_state = SimpleNamespace(nums_dict={VLLMS_TILE: plan}, **places), slots >= 0
    return lambda: (
        module.causal_conv1d_fn(a.x.T, a.weight, None, a.state, bounds, slots, has_state, metadata=metadata).T
    )


def sglang_conv(op: str, a: SimpleNamespace) -> Thunk:
    kernel, slots, bounds = partial(sglang_kernel, "mamba.causal_conv1d_triton"), a.batch.slots, a.batch.cu_seqlens_q
    state = a.state.contiguous()
    if bounds is None:
        return partial(kernel("causal_conv1d_update"), a.x, state, a.weight, None, "silu", conv_state_indices=slots)
    prefill = partial(kernel("causal_conv1d_fn"), a.x.T, a.weight, None, state, bounds, bounds.diff().tolist())
    has_state = slots >= 0
    return lambda: prefill(slots, has_state).T


def _packed_decode(module: str, a: SimpleNamespace) -> Callable[[Tensor], Tensor]:
    """It takes the query, the key and the value side by side."""
    kernel = import_module(module).fused_recurrent_gated_delta_rule_packed_decode
    out, scale = torch.empty_like(a.value[:, None], memory_format=torch.contiguous_format), a.key.shape[2] ** -0.5

    def run(rows: Tensor) -> Tensor:
        kernel(rows, a.log_decay, a.beta, a.a_log, a.dt_bias, scale, a.state, out, a.batch.slots, True)
        return out

    return run


def _decode_of(module: str) -> Peer:
    return lambda op, a: partial(_packed_decode(module, a), torch.cat([a.query, a.key, a.value], dim=1).flatten(1))


def fla_prefill(op: str, a: SimpleNamespace) -> Thunk:
    kernel = getattr(import_module("fla.ops"), "chunk_kda" if a.log_decay.dim() == 3 else "chunk_gated_delta_rule")
    rows, first = [each[None] for each in (a.query, a.key, a.value, a.log_decay, a.beta)], a.state[a.batch.slots]
    options = {"initial_state": first.mT.contiguous(), "output_final_state": True, "cu_seqlens": a.batch.cu_seqlens_q}
    return lambda: kernel(*rows, **options)[0]


def flashinfer_prefill(op: str, a: SimpleNamespace, use_cp: bool) -> Thunk | None:
    """With `use_cp`, it splits a prompt among SMs."""
    kernel, first = import_module("flashinfer.gdn_prefill").chunk_gated_delta_rule, a.state[a.batch.slots]
    if use_cp and len(first) > 1:
        return None
    results = {"output": torch.empty_like(a.value), "output_state": torch.empty_like(first), "output_final_state": True}
    options = {"initial_state": first, "cu_seqlens": a.batch.cu_seqlens_q, "use_cp": use_cp}
    call = partial(kernel, a.query, a.key, a.value, a.log_decay.exp(), a.beta, **options, **results)
    return lambda: call()[0]


def vllm_in_three(conv: SimpleNamespace, rule: SimpleNamespace, gate: Tensor, weight: Tensor) -> Thunk:
    convolve, advance = vllm_conv("", conv), _packed_decode(f"{VLLMS_FLA}.fused_recurrent", rule)
    norm = partial(import_module(f"{VLLMS_FLA}.layernorm_guard").layer_norm_fwd, is_rms_norm=True)
    return lambda: norm(advance(convolve()).flatten(0, 2), weight, None, 1e-6, z=gate.flatten(0, 1))[0]  # type: ignore[arg-type]


def vllm_in_two(conv: SimpleNamespace, rule: SimpleNamespace, gate: Tensor, weight: Tensor) -> Thunk:
    """Its kernel for draft tokens has the norm too."""
    kernel, convolve, out = vllm_ops()._C.fused_gdn_decode_post_conv_mtp, vllm_conv("", conv), torch.empty_like(gate)
    slots = rule.batch.slots
    batch = slots[:, None], torch.arange(len(slots) + 1).to(slots), torch.ones_like(slots)

    def run() -> Tensor:
        gates = rule.log_decay, rule.beta, rule.a_log, rule.dt_bias
        kernel(convolve(), *gates, *batch, rule.state, gate, weight, out, gate.shape[2] ** -0.5, 1e-6, "silu")
        return out

    return run


CONV: dict[str, list[Peer]] = {"vLLM": [vllm_conv], "SGLang": [sglang_conv]}
DECODE: dict[str, list[Peer]] = {
    "vLLM": [_decode_of(f"{VLLMS_FLA}.fused_recurrent")],
    "SGLang": [_decode_of("sglang.kernels.ops.attention.fla.fused_recurrent")],
}
# vLLM and SGLang call FlashInfer's, or copies of FLA's.
PREFILL: dict[str, list[Peer]] = {
    "FLA": [fla_prefill],
    "FlashInfer": [partial(flashinfer_prefill, use_cp=use_cp) for use_cp in (False, True)],
}
WHOLE = {"vLLM in three launches": vllm_in_three, "vLLM in two": vllm_in_two}
