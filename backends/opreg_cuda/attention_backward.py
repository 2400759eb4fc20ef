"""`attention_backward` on Hopper. csrc/attention/backward/call.cuh explains its two passes."""

import math
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from opreg import Call
from opreg.kit import MOST_KEYS, Extent, aligned, gpu_of
from opreg_cuda import claims, nvcc
from opreg_cuda.variants import hopper, limits

SOURCE = "attention/backward/backward.cu"
OWNED_ROWS = 128  # of a job
COUNTS_BYTES, TERMS_BYTES, TILE_BYTES = 16, 8, 32  # the workspace's parts in call.cuh, which checks their sum
MOST_CHANNELS = 320  # of a key and a value, whose gradients share a thread's registers
SMALLEST_CAP = 2**-20  # the kernel raises a smaller one, which changes no weight, but would change its derivative
OTHER_SHARED_BYTES = 3072  # barriers, jobs, and the terms of streamed queries
FEWEST_ROWS = 4096  # (query, head) pairs of a part, so that its steps outweigh summing the partial gradients


class BackwardKernel(Protocol):
    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        out: Tensor,
        lse: Tensor,
        grad_out: Tensor,
        grad_lse: Tensor | None,
        grad_query: Tensor,
        grad_key: Tensor,
        grad_value: Tensor,
        sink_terms: Tensor | None,
        parts: int,
        workspace: Tensor,
        cu_seqlens_q: Tensor | None,
        cu_seqlens_k: Tensor | None,
        scale: float | None,
        soft_cap: float | None,
        causal: bool,
        window: int,
        sinks: Tensor | None,
        # params.cuh reads these too, for a paged call.
        kv_lens: Tensor | None = None,
        block_table: Tensor | None = None,
        heads_first: bool = False,
        q_scale: float | Tensor | None = None,
        k_scale: float | Tensor | None = None,
        v_scale: float | Tensor | None = None,
        prefix_plan: Tensor | None = None,
        prefix_slots: Tensor | None = None,
        leaves_out: bool = False,
        /,
    ) -> None: ...


@dataclass(frozen=True)
class Plan:
    kernel: BackwardKernel
    processors: int


def declines(call: Call) -> str | None:
    extent = Extent.of(call)
    sizes = extent.head_size, extent.value_size
    if nvcc.architecture(call.device) != "90a":
        return "needs Hopper"
    if any(size % 8 for size in sizes) or sum(map(_channels, sizes)) > MOST_CHANNELS or max(sizes) > 192:
        return f"takes head sizes that are multiples of 8, each at most 192, and at most {MOST_CHANNELS} in sum"
    if limits.may_have_large_scores(call) or 0 < (call.soft_cap or 0) < SMALLEST_CAP:
        return "has no build for an extreme scale or soft_cap"
    if not (call.query.numel() > 0 and call.key.numel() > 0):
        return "needs a query and a key, since the TMA takes no empty tensor"
    rows = extent.tokens + call.key.numel() // (extent.kv_heads * extent.head_size) + 2 * extent.sequences
    if rows * extent.kv_heads * extent.group > 2**30:
        return "counts rows and jobs in 32 bits, and the batch has too many"
    return limits.declines(call, extent)


def defines(call: Call) -> dict[str, Any]:
    extent = Extent.of(call)
    head_size, value_size = int(extent.head_size), int(extent.value_size)
    macros = {"dtype": call.dtype, "head_size": head_size, "value_size": value_size, "capped": bool(call.soft_cap)}
    # A step's scores, dP and rounded weights take the registers that the gradients leave. Other steps and stages that
    # fit were within 2% of these on an H100.
    channels = _channels(head_size) + _channels(value_size)
    steps = {
        "keys": 96 if channels <= 128 else 64 if channels <= 256 else 32,
        "queries": 128 if channels <= 256 else 64,
    }
    row_bytes = hopper.panel_bytes(head_size) + hopper.panel_bytes(value_size)
    rows = (gpu_of(call.device).shared_bytes - OTHER_SHARED_BYTES) // row_bytes
    for side, step in steps.items():
        owned_stages = 2 if rows >= 2 * OWNED_ROWS + 3 * step else 1
        stages = min((rows - owned_stages * OWNED_ROWS) // step, 3)
        macros |= {f"{side}_step": step, f"{side}_stages": stages, f"{side}_owned_stages": owned_stages}
    return macros


def prepare(call: Call) -> Plan:
    kernel = nvcc.load(BackwardKernel, SOURCE, nvcc.architecture(call.device), defines(call))
    return Plan(kernel, gpu_of(call.device).processors)


@claims.implement(
    "attention_backward",
    dtypes=[torch.float16, torch.bfloat16],
    features=["strided", "value_size"],
    declines=declines,
    prepare=prepare,
)
def attention_backward(
    plan: Plan,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    lse: Tensor,
    grad_output: Tensor,
    grad_lse: Tensor | None = None,
    *,
    soft_cap: float | None = None,
    causal: bool = False,
    window: int | None = None,
    scale: float | None = None,
    sinks: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_q_len: int | None = None,
    max_kv_len: int | None = None,
    batch_invariant: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """`max_q_len` and `max_kv_len` are not needed, since the jobs are listed on the GPU."""
    heads, kv_heads = query.shape[-2], key.shape[-2]
    tokens, keys = math.prod(query.shape[:-2]), math.prod(key.shape[:-2])
    batch = math.prod(query.shape[:-3])
    sequences = batch if cu_seqlens_q is None else cu_seqlens_q.numel()
    most_tiles = (tokens + keys) // OWNED_ROWS + 2 * sequences + 2
    workspace = query.new_empty(
        COUNTS_BYTES + TERMS_BYTES * tokens * heads + TILE_BYTES * most_tiles, dtype=torch.uint8
    )

    # Where the keys' tiles are too few to fill the GPU, several jobs share each, and write partial gradients.
    filling = 2 * plan.processors // (batch * -(-key.shape[-3] // OWNED_ROWS) * kv_heads)
    parts = 1 if batch_invariant else max(min(filling, tokens // batch * heads // kv_heads // FEWEST_ROWS), 1)
    if parts == 1:
        gradients = [x.new_empty(x.shape) for x in (key, value)]
    else:
        gradients = [x.new_empty(*x.shape[:-1], parts, x.shape[-1], dtype=torch.float32) for x in (key, value)]
    grad_query = query.new_empty(query.shape)
    sink_terms = None if sinks is None else query.new_empty(heads, tokens + 1, dtype=torch.float32)
    plan.kernel(
        aligned(query),
        aligned(key),
        aligned(value),
        aligned(output.contiguous()),
        lse.contiguous(),
        aligned(grad_output.contiguous()),
        None if grad_lse is None else grad_lse.contiguous(),
        grad_query,
        gradients[0],
        gradients[1],
        sink_terms,
        parts,
        workspace,
        cu_seqlens_q,
        cu_seqlens_k,
        scale and float(scale),
        soft_cap and float(soft_cap),
        causal,
        MOST_KEYS if window is None else min(window, MOST_KEYS),
        sinks,
    )
    grad_key, grad_value = gradients if parts == 1 else (x.sum(dim=-2).to(key.dtype) for x in gradients)
    grad_sinks = None if sinks is None or sink_terms is None else sink_terms.sum(dim=1).to(sinks.dtype)
    return grad_query, grad_key, grad_value, grad_sinks


def _channels(size: int) -> int:
    """A head size, rounded up to columns that a wgmma can have."""
    return -(-size // 32) * 32
