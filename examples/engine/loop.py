"""The serving loop: schedule a step, run it, and hand each request its new tokens."""

import math
from itertools import islice

import torch
from torch import Tensor

from opreg.kit import KvFormat

from .blocks import BlockPool
from .models import Llama
from .request import Request
from .runner import BLOCK_SIZE, Runner
from .scheduler import Scheduler


class Engine:
    """Generation for requests that come and go.

    blocks: the size of the KV cache, in blocks of 16 tokens
    max_batch, max_step_tokens: the most requests and tokens in a step; a longer prompt is prefilled in chunks
    speculate: the most tokens to guess ahead for a request, by prompt lookup
    cache_dtype: such as `torch.float8_e4m3fn`; by default the model's
    kv_format: "int8", "k8v4" or "int4", for a smaller cache
    graphs: on a GPU, decode from CUDA graphs
    """

    @torch.inference_mode()
    def __init__(
        self,
        model: Llama,
        blocks: int,
        *,
        max_batch: int = 64,
        max_step_tokens: int = 2048,
        speculate: int = 0,
        cache_dtype: torch.dtype | None = None,
        kv_format: KvFormat | None = None,
        graphs: bool = True,
    ) -> None:
        if min(blocks, max_batch, max_step_tokens) < 1 or speculate < 0:
            raise ValueError("blocks, max_batch and max_step_tokens must be positive, and speculate at least 0")
        self.model, self.capacity = model, blocks * BLOCK_SIZE
        graphs = graphs and model.device.type == "cuda"
        caches = model.empty_caches(blocks, BLOCK_SIZE, cache_dtype or model.embedding.dtype, kv_format)
        self.runner = Runner(
            model, caches + model.empty_states(max_batch * (1 + speculate)), max_batch, kv_format, graphs
        )
        self.pool = BlockPool(blocks, BLOCK_SIZE, self.runner.copy_block, shares=not model.has_states)
        self.scheduler = Scheduler(self.pool, max_batch, max_step_tokens, speculate)

    def add(self, request: Request) -> None:
        """Queue a request, at any time. One that could never be served is refused here."""
        if not request.tokens:
            raise ValueError("a prompt has no tokens")
        if not all(0 <= token < len(self.model.embedding) for token in request.tokens):
            raise ValueError(f"a prompt has a token outside the model's vocabulary of {len(self.model.embedding)}")
        if not 0 <= request.temperature < math.inf:
            raise ValueError(f"a temperature must be finite and at least 0, not {request.temperature}")
        for owner, limit in (("model", self.model.max_length), ("cache", self.capacity)):
            if (needed := request.max_length) > limit:
                raise ValueError(f"a prompt and its answer need {needed} positions, but the {owner} has {limit}")
        if request in self.scheduler.waiting or request in self.scheduler.running:
            raise ValueError("this request has been added already")
        if not request.is_done:
            self.scheduler.waiting.append(request)

    @torch.inference_mode()
    def step(self) -> bool:
        """Run the model once. False if there was nothing left to do."""
        if not (chunks := self.scheduler.schedule()):
            return False
        temperatures = [chunk.request.temperature for chunk in chunks for _ in range(1 + len(chunk.draft))]
        logit, token = with_noise(self.runner.run(chunks), temperatures).max(dim=1)
        if -1 in (tokens := token.where(logit.isfinite(), -1).tolist()):
            raise RuntimeError("the model's logits are not finite; if it overflows float16, use bfloat16")
        predicted = iter(tokens)
        for chunk in chunks:
            self.scheduler.advance(chunk, list(islice(predicted, 1 + len(chunk.draft))))
        return True

    def generate(self, requests: list[Request]) -> list[list[int]]:
        for request in requests:
            self.add(request)
        while self.step():
            pass
        return [request.answer for request in requests]


def with_noise(logits: Tensor, temperatures: list[float]) -> Tensor:
    """The largest of a row is then a sample at that row's temperature (the Gumbel-max trick)."""
    if not any(temperatures):
        return logits
    waits = torch.empty_like(logits, dtype=torch.float32).exponential_().clamp_min_(torch.finfo(torch.float32).tiny)
    return logits - waits.new_tensor(temperatures)[:, None] * waits.log_()
