"""`attention_backward`: one kernel for dQ, then one for dK and dV. Neither adds atomically, so the bits repeat."""

import math
from functools import partial

import torch
from torch import Tensor

from opreg import Call, kit, registry
from opreg.kit import Extent
from opreg_triton import backward_tiling, launch, target, tiling
from opreg_triton.attention_plan import needs_float64, scoring_of, shape_of
from opreg_triton.backward_tiling import BackwardTiling
from opreg_triton.launch import Kernel
from opreg_triton.tiling import ceil_div
from opreg_triton.traits import BackwardTraits
from opreg_triton.views import Heads, RowTerms, indices, token_heads, vector

# Under a causal mask the longest program takes twice the mean, so it takes two for each processor to even them out.
PROGRAMS_PER_PROCESSOR = 2
FEWEST_ROWS = 512  # (query, head) pairs of a part, so that its steps outweigh writing its partial gradients


def declines(call: Call) -> str | None:
    extent = Extent.of(call)
    shape = shape_of(call, extent)
    if not backward_tiling.choose(shape, target.of(call.device)):
        return f"heads of {shape.head_size} and {shape.value_size} elements do not fit in shared memory"
    return extent.excess() or target.declines(call)


class BackwardPlan:
    """The kernels for calls of any token count, length and stride."""

    def __init__(self, call: Call) -> None:
        extent = Extent.of(call)
        self._shape = shape_of(call, extent)
        self._target = target.of(call.device)
        self._may_split = not call.batch_invariant
        self.kv_heads = int(extent.kv_heads)
        self.group = int(extent.group)

        scale, soft_cap, window = scoring_of(call, self._shape)
        self.scoring = (scale, soft_cap, window if call.causal else None)
        is_extreme = needs_float64(scale, soft_cap)
        self.score_dtype = torch.float64 if is_extreme else torch.float32

        tile = backward_tiling.choose(self._shape, self._target, is_extreme)
        assert tile, "`declines` has ruled this out"
        self.owned = tile.owned
        self.grad_query, self.grad_key_value = self._kernels(tile)

    def parts(self, key_tiles: int, queries: int) -> int:
        """How many programs share a tile of keys. The partial gradients' memory is bounded by the GPU's size."""
        if not self._may_split:
            return 1
        filling = self._target.processors * PROGRAMS_PER_PROCESSOR // max(key_tiles * self.kv_heads, 1)
        return max(min(filling, queries * self.group // FEWEST_ROWS), 1)

    def _kernels(self, tile: BackwardTiling) -> tuple[Kernel, list[Kernel]]:
        shape = self._shape
        by_query = BackwardTraits(
            self._target.sm,
            self.kv_heads,
            self.group,
            shape.head_size,
            *tiling.key_channels(shape.head_size),
            shape.value_size,
            tiling.value_channels(shape),
            tile_rows=tile.owned,
            tile_keys=tile.step,
        )
        by_key = by_query._replace(tile_rows=tile.step, tile_keys=tile.owned)
        halves = [by_key._replace(has_grad_value=False), by_key._replace(has_grad_key=False)]
        passes = halves if tile.has_two_passes else [by_key]
        kernel = partial(
            launch.kernel, self._target, num_warps=tile.warps, num_stages=tile.stages, enable_fp_fusion=True
        )
        return kernel("grad_query", by_query), [kernel("grad_key_value", traits) for traits in passes]


@registry.implement(
    "attention_backward",
    backend="triton",
    devices=target.DEVICES,
    dtypes=kit.FLOATS,
    features=["strided", "value_size"],
    graph_safe=True,
    symbolic=True,
    declines=declines,
    prepare=BackwardPlan,
)
def attention_backward(
    plan: BackwardPlan,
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
    key_range: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    batch_invariant: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """The plan holds `soft_cap`, `causal`, `window`, `scale` and `batch_invariant`. The hints are not needed."""
    *token_shape, heads, _ = query.shape
    tokens = math.prod(token_shape)
    queries = token_shape[-1] if token_shape else 1
    keys = key.shape[-3]
    sequences = math.prod(token_shape[:-1]) if cu_seqlens_q is None else cu_seqlens_q.numel()  # with the leading rows
    if grad_output.stride(-1) != 1:  # as from `output.sum()`. Each tile of keys would read it an element at a time
        grad_output = grad_output.contiguous()

    def by_token(rows: Tensor | None) -> Heads | None:
        return None if rows is None else token_heads(rows, len(token_shape), 1)

    def tiles(rows: int) -> int:  # in a packed batch, each sequence may end amid a tile
        whole = ceil_div(rows, plan.owned)
        return whole * sequences if cu_seqlens_q is None else whole + sequences

    def per_row(dtype: torch.dtype) -> Tensor:
        return query.new_empty(heads, tokens, dtype=dtype)

    shared = (
        by_token(query),
        token_heads(key, key.dim() - 2, 0),
        token_heads(value, key.dim() - 2, 0),
        by_token(grad_output),
        RowTerms(per_row(plan.score_dtype), per_row(torch.float32)),
        *indices(cu_seqlens_q),
        *indices(cu_seqlens_k),
        *plan.scoring,
        by_token(key_range),
        None if alibi_slopes is None else vector(alibi_slopes),
    )
    counts = (sequences, queries, keys, tokens)

    grad_query = query.new_empty(query.shape)
    sink_terms = None if sinks is None else per_row(torch.float32)
    own = (by_token(output), by_token(lse), by_token(grad_lse), None if sinks is None else vector(sinks))
    programs = tiles(queries * plan.group) * plan.kv_heads
    plan.grad_query.launch(programs, (grad_query, sink_terms, *own, *shared), counts)

    key_tiles = tiles(keys)
    parts = plan.parts(key_tiles, queries)
    if parts == 1:
        gradients = [x.new_empty(x.shape) for x in (key, value)]
    else:
        gradients = [x.new_empty(*x.shape[:-1], parts, x.shape[-1], dtype=torch.float32) for x in (key, value)]
    for kernel in plan.grad_key_value:
        kernel.launch(key_tiles * parts * plan.kv_heads, (*gradients, *shared), (*counts, parts))
    grad_key, grad_value = gradients if parts == 1 else (x.sum(dim=-2).to(key.dtype) for x in gradients)
    grad_sinks = None if sinks is None or sink_terms is None else sink_terms.sum(dim=1).to(sinks.dtype)
    return grad_query, grad_key, grad_value, grad_sinks
