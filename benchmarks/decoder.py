"""A Llama 3 8B decode layer, from a CUDA graph: the time that each library's kernels add to its four products."""

import statistics
from collections.abc import Mapping
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from benchmarks import attention_peers, layer_peers, measure, peers
from benchmarks.peers import Peer, in_turn
from benchmarks.record import Record
from benchmarks.report import DEFAULT, MATMULS
from benchmarks.rows import BLOCK_SIZE, DEVICE, LLAMA, Model, table
from benchmarks.steps import Step, even
from opreg import Tolerance
from opreg.runtime.dispatch.comparison import largest_error
from opreg.runtime.dispatch.state import state
from opreg.tuning.timing import Thunk, device_time

BATCHES = ((1, 1024), (16, 1024), (64, 2048))  # sequences, and the keys of each
LAYERS, ROUNDS = 4, 5  # in a graph; of each entrant, in turn
TOLERANCE = Tolerance(rtol=2**-5)  # roundings add up over a layer

Kernels = Mapping[str, Peer]
VLLM: Kernels = {
    "add_rms_norm": layer_peers.vllm,
    "rope_kv_write": peers.vllm,
    "paged_attention": partial(attention_peers.fa3, planned=True),
    "act_and_mul": layer_peers.vllm,
}
OURS: Kernels = dict.fromkeys(VLLM, partial(measure.ours, DEFAULT))


class Layer:
    """Random weights, a cache and the buffers between the kernels."""

    def __init__(self, sequences: int, keys: int, model: Model = LLAMA, hidden: int = 4096, wide: int = 14336) -> None:
        self.model, self.heads = model, [model.query_heads, model.kv_heads, model.kv_heads]
        attended, projected = model.query_heads * model.head_size, sum(self.heads) * model.head_size
        shapes = (projected, hidden), (hidden, attended), (2 * wide, hidden), (hidden, wide)
        self.weights = [(model.normal(*shape) * shape[1] ** -0.5).T for shape in shapes]
        self.x, self.residual, self.qkv, self.gate_up, self.gated = (
            model.normal(sequences, width) for width in (hidden, hidden, projected, 2 * wide, wide)
        )
        self.norm_weight, self.first_x = model.normal(hidden), self.x.clone()
        self.attention = Step(model, even(sequences, keys))()
        self.positions = torch.full((sequences,), keys - 1, device=DEVICE)
        self.slots = self.attention["batch"].block_table[:, -1].long() * BLOCK_SIZE + (keys - 1) % BLOCK_SIZE

    def on(self, kernels: Kernels | None) -> Thunk:
        """The whole layer or, without kernels, its products alone."""

        def kernel(op: str, **arguments: Any) -> Any:
            if kernels is None:
                return lambda: self.attention["query"]
            return kernels[op](op, SimpleNamespace(**state.catalog.spec(op).bind(**arguments)))

        size, (to_qkv, to_output, up, down) = self.model.head_size, self.weights
        query, key, value = self.qkv.unflatten(1, (-1, size)).split(self.heads, dim=1)
        caches = {name: self.attention[name] for name in ("key_cache", "value_cache")}
        rotation = {
            "positions": self.positions,
            "head_size": size,
            "cos_sin_cache": table(size, self.model.max_position),
        }
        norm = kernel("add_rms_norm", x=self.x, residual=self.residual, weight=self.norm_weight, inplace=True)
        attend = kernel("paged_attention", **self.attention | {"query": query})
        return in_turn(
            norm,
            partial(torch.mm, self.x, to_qkv, out=self.qkv),
            kernel("rope_kv_write", query=query, key=key, value=value, slot_mapping=self.slots, **rotation, **caches),
            lambda: torch.mm(attend().flatten(1), to_output, out=self.x),
            norm,
            partial(torch.mm, self.x, up, out=self.gate_up),
            kernel("act_and_mul", x=self.gate_up, out=self.gated),
            partial(torch.mm, self.gated, down, out=self.x),
        )

    def output_of(self, run: Thunk) -> Tensor:
        self.x.copy_(self.first_x)
        self.residual.zero_()
        run()
        return self.x.clone()


def times(layer: Layer, entrants: Mapping[str, Kernels]) -> dict[str, float]:
    """Microseconds: of the products, and of what each entrant adds. Raises ParityError if one's result is wrong."""
    expected = layer.output_of(layer.on(dict.fromkeys(VLLM, partial(measure.ours, "torch"))))
    runs = {name: layer.on(kernels) for name, kernels in entrants.items()}
    for name, run in runs.items():
        largest_error(name, layer.output_of(run), expected, TOLERANCE)
    runs[MATMULS] = layer.on(None)
    rounds = [{name: device_time([run] * LAYERS, DEVICE).median for name, run in runs.items()} for _ in range(ROUNDS)]
    medians = {name: statistics.median(each[name] for each in rounds) for name in runs}
    return {name: taken - medians[MATMULS] * (name in entrants) for name, taken in medians.items()}


def main() -> None:
    record = Record("decoder", DEVICE)
    for sequences, keys in BATCHES:
        record.add(f"{sequences}x{keys}", times(Layer(sequences, keys), {DEFAULT: OURS, "vLLM": VLLM}), ["vLLM"])
    record.show()


if __name__ == "__main__":
    main()
