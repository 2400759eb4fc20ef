"""From a step's chunks to tensors, through the model, to logits."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

import opreg
from opreg import PagedBatch, StateBatch
from opreg.kit import KvFormat

from .layers import Step
from .models import Llama
from .request import Chunk

BLOCK_SIZE = 16
PADDING = 0, 0, 0, -1  # a row of a `Decoder` without keys or a state, which reads and writes nothing


class Runner:
    def __init__(
        self, model: Llama, caches: list[Tensor], max_batch: int, kv_format: KvFormat | None, graphs: bool
    ) -> None:
        self.model, self.caches, self.kv_format = model, caches, kv_format
        sizes = {min(2**power, max_batch) for power in range(max_batch.bit_length() + 1)}
        self.decoders = [Decoder(model, self.caches, kv_format, size, graphs) for size in sorted(sizes)]

    def copy_block(self, source: int, target: int) -> None:
        for cache in self.caches:
            opreg.copy_blocks(cache, cache, torch.tensor([[source, target]]), dim=1)  # in all layers at once

    def run(self, chunks: list[Chunk]) -> Tensor:
        """For each chunk in turn, the logits after its last token and after each token of its draft."""
        if all(chunk.q_len == 1 and chunk.kv_len > chunk.request.prompt_length for chunk in chunks):
            return next(decoder for decoder in self.decoders if decoder.size >= len(chunks)).run(chunks)
        return self.run_mixed(chunks)

    def run_mixed(self, chunks: list[Chunk]) -> Tensor:
        """Any mix of prefills, decodes and drafts, packed end to end without padding."""
        device, q_lens = self.model.device, [chunk.q_len for chunk in chunks]
        blocks, kv_lens = [chunk.request.blocks for chunk in chunks], [chunk.kv_len for chunk in chunks]
        batch = PagedBatch.from_lists(blocks, kv_lens, q_lens, device=device)
        tokens = [token for chunk in chunks for token in chunk.tokens + chunk.draft]
        x = self.model.embed(torch.tensor(tokens, device=device))
        positions, slots = batch.locate(len(tokens), BLOCK_SIZE)
        if any(chunk.request.images for chunk in chunks):
            positions = positions.repeat(3, 1)
            for chunk, own_x, own_positions in zip(chunks, x.split(q_lens), positions.split(q_lens, 1), strict=True):
                place_images(chunk, own_x, own_positions)
        ends = zip(chunks, accumulate(q_lens), strict=True)
        rows = [row for chunk, end in ends for row in range(end - len(chunk.draft) - 1, end)]
        states = state_batch(chunks, batch) if self.model.has_states else None
        step = Step(batch, positions, slots, self.kv_format, states)
        return self.model(x, step, self.caches, torch.tensor(rows, device=device))


def state_batch(chunks: list[Chunk], batch: PagedBatch) -> StateBatch:
    """The state after each guess is saved too, so that the scheduler can go on from the last one that was right."""
    on_device = partial(torch.tensor, device=batch.kv_lens.device)
    saves = [
        slot
        for chunk in chunks
        for slot in [-1] * (len(chunk.tokens) - 1) + chunk.request.states[: 1 + len(chunk.draft)]
    ]
    return StateBatch(
        on_device([chunk.request.states[0] for chunk in chunks]),
        batch.cu_seqlens_q,
        has_state=on_device([chunk.request.cached > 0 for chunk in chunks]),
        save_slots=on_device(saves) if any(chunk.draft for chunk in chunks) else None,
    )


def place_images(chunk: Chunk, x: Tensor, positions: Tensor) -> None:
    """Replace a chunk's embeddings and positions [3, q_len] with those that its request's images give it."""
    if images := chunk.request.images:
        span = slice(chunk.request.cached, chunk.kv_len)
        in_prompt = len(images.embeddings[span])
        x[:in_prompt] = images.embeddings[span]
        positions[:, :in_prompt] = images.positions[:, span]
        positions[:, in_prompt:] += images.delta


class Decoder:
    """One token for each of up to `size` requests. Its inputs never move, so a CUDA graph can replay it."""

    def __init__(self, model: Llama, caches: list[Tensor], kv_format: KvFormat | None, size: int, graphs: bool) -> None:
        self.model, self.caches, self.kv_format, self.size = model, caches, kv_format, size
        most_blocks = min(caches[0].shape[1], model.max_length // BLOCK_SIZE + 1)
        self.block_table = torch.zeros(size, most_blocks, dtype=torch.int32, device=model.device)
        self.inputs = torch.tensor([PADDING] * size, dtype=torch.int32, device=model.device).T.contiguous()
        self.launch = captured(self.forward, model.device) if graphs else self.forward

    def forward(self) -> Tensor:
        tokens, kv_lens, deltas, states = self.inputs
        batch = PagedBatch(self.block_table, kv_lens)
        positions, slots = batch.locate(self.size, BLOCK_SIZE)
        step = Step(batch, positions + deltas, slots, self.kv_format, StateBatch(states))
        return self.model(self.model.embed(tokens), step, self.caches, slice(None))

    def run(self, chunks: list[Chunk]) -> Tensor:
        requests = [chunk.request for chunk in chunks]
        rows = [
            (each.tokens[each.cached], each.cached + 1, each.images.delta if each.images else 0, each.states[0])
            for each in requests
        ]
        self.inputs.copy_(torch.tensor(rows + [PADDING] * (self.size - len(rows))).T)
        table = PagedBatch.from_lists([each.blocks for each in requests], [row[1] for row in rows]).block_table
        self.block_table[: len(rows), : table.shape[1]] = table
        return self.launch()[: len(rows)]


def captured(forward: Callable[[], Tensor], device: torch.device) -> Callable[[], Tensor]:
    """`forward` as a CUDA graph. Each replay overwrites the result of the one before."""
    with torch.cuda.device(device), opreg.registry.use(graph_safe=True):
        forward()  # builds the kernels, which a capture cannot do
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = forward()

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay
