"""Generate text with a Llama-style model whose RoPE, cache writes and attention come from the registry.

    python examples/generate.py --prompt "What is a rotary embedding?" --prompt "Name three rivers."

transformers only loads the weights and the tokenizer. The prompts share one batch, without padding, and
one paged cache.
"""

import math
import sys
import time
from collections.abc import Callable, Collection, Iterator
from enum import StrEnum
from itertools import accumulate, chain
from typing import Annotated, Any

import torch
import transformers
import typer
from torch import Tensor, nn
from torch.nn.functional import rms_norm, silu
from torch.nn.utils.rnn import pad_sequence

from opreg import OpregError, PagedBatch, RotaryEmbedding, registry

MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")
BLOCK_SIZE = 16

rope_kv_write = registry.get("rope_kv_write")
paged_attention = registry.get("paged_attention")

Cache = tuple[Tensor, Tensor]  # one layer's keys and values, each [blocks, BLOCK_SIZE, kv_heads, head_size]


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """For a decode's few rows on a CPU, MKL is up to three times faster with the weights on the left."""
    if x.is_cuda or len(x) > 16:
        return nn.functional.linear(x, weight, bias)
    product = (weight @ x.T).T.contiguous()
    return product if bias is None else product + bias


def fused(*parts: nn.Linear) -> Callable[[Tensor], Tensor]:
    """Linear layers with a common input, as one matrix product."""
    weight = torch.cat([part.weight.data for part in parts])
    bias = None if parts[0].bias is None else torch.cat([part.bias.data for part in parts])
    return lambda x: linear(x, weight, bias)


def norm(source: Any) -> Callable[[Tensor], Tensor]:
    weight, eps = source.weight.data, source.variance_epsilon
    return lambda x: rms_norm(x, weight.shape, weight, eps)


class Layer:
    """Attention, then a gated MLP, on the weights of one of transformers' decoder layers."""

    def __init__(self, source: Any, config: Any, rope: RotaryEmbedding) -> None:
        attention, mlp = source.self_attn, source.mlp
        self.attention_norm, self.mlp_norm = (norm(source.input_layernorm), norm(source.post_attention_layernorm))
        self.qkv, self.out = (fused(attention.q_proj, attention.k_proj, attention.v_proj), fused(attention.o_proj))
        self.gate_up, self.down = fused(mlp.gate_proj, mlp.up_proj), fused(mlp.down_proj)
        self.rope, self.eps = rope, config.rms_norm_eps
        self.heads = [config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads]
        self.q_norm = attention.q_norm.weight.data if config.model_type == "qwen3" else None
        self.k_norm = attention.k_norm.weight.data if config.model_type == "qwen3" else None
        self.window = getattr(config if config.model_type == "mistral" else attention, "sliding_window", None)

    def __call__(self, x: Tensor, positions: Tensor, slots: Tensor, batch: PagedBatch, cache: Cache) -> Tensor:
        head_size, table = self.rope.head_size, self.rope.cos_sin_cache
        q, k, v = self.qkv(self.attention_norm(x)).view(len(x), -1, head_size).split(self.heads, dim=1)
        norms = {"q_norm": self.q_norm, "k_norm": self.k_norm, "eps": self.eps}
        rope_kv_write(positions, q, k, v, head_size, table, *cache, slots, **norms)
        x += self.out(paged_attention(q, *cache, batch, window=self.window).flatten(1))
        gate, up = self.gate_up(self.mlp_norm(x)).chunk(2, dim=1)
        x += self.down(silu(gate) * up)
        return x


class Decoder:
    """Greedy generation with the weights of a transformers model, on their device and in their dtype."""

    def __init__(self, model: Any) -> None:
        self.rope = RotaryEmbedding.from_config(model.config).to(model.device)
        self.embedding, self.unembedding = model.model.embed_tokens.weight.data, model.lm_head.weight.data
        self.layers = [Layer(layer, model.config, self.rope) for layer in model.model.layers]
        self.norm = norm(model.model.norm)
        self.block_shape = BLOCK_SIZE, model.config.num_key_value_heads, self.rope.head_size

    @torch.inference_mode()
    def generate(
        self, prompts: list[list[int]], max_new_tokens: int, stop: Collection[int] = (), graphs: bool = True
    ) -> list[list[int]]:
        """The tokens that follow each prompt, up to and including the first one in `stop`."""
        longest, limit = max(map(len, prompts)) + max_new_tokens, len(self.rope.cos_sin_cache)
        if longest > limit:
            raise ValueError(f"a prompt and its answer need {longest} positions, but the model has {limit}")
        if not all(prompts):
            raise ValueError("a prompt has no tokens")
        answers: list[list[int]] = [[] for _ in prompts]
        running = set(range(len(prompts)))
        for tokens in self.steps(prompts, max_new_tokens, graphs):
            for i in running:
                answers[i].append(tokens[i])
            running = {i for i in running if tokens[i] not in stop}
            if not running:
                break
        return answers

    def steps(self, prompts: list[list[int]], count: int, graphs: bool) -> Iterator[list[int]]:
        """Yield every sequence's next token, `count` times: a prefill, then decode steps."""

        def indices(values: Any) -> Tensor:
            return torch.tensor(list(values), device=self.embedding.device)

        lengths = [len(prompt) for prompt in prompts]
        blocks = [math.ceil((length + count) / BLOCK_SIZE) for length in lengths]
        block_table = pad_sequence(list(indices(range(sum(blocks))).split(blocks)), batch_first=True)
        shape = sum(blocks), *self.block_shape
        caches = [(self.embedding.new_empty(shape), self.embedding.new_empty(shape)) for _ in self.layers]

        def forward(tokens: Tensor, sequences: Tensor, positions: Tensor, batch: PagedBatch) -> Tensor:
            slots = block_table[sequences, positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE
            x = self.embedding[tokens]
            for layer, cache in zip(self.layers, caches, strict=True):
                x = layer(x, positions, slots, batch, cache)
            last = x if batch.cu_seqlens_q is None else x[batch.cu_seqlens_q[1:] - 1]
            return linear(self.norm(last), self.unembedding).argmax(dim=1)

        sequences, kv_lens = indices(range(len(prompts))), indices(lengths)
        batch = PagedBatch(block_table, kv_lens, indices(accumulate(lengths, initial=0)), max_q_len=max(lengths))
        positions = indices(chain(*map(range, lengths)))
        tokens = forward(indices(chain(*prompts)), sequences.repeat_interleave(kv_lens), positions, batch)
        yield tokens.tolist()

        def decode() -> None:
            kv_lens.add_(1)
            tokens.copy_(forward(tokens, sequences, kv_lens - 1, PagedBatch(block_table, kv_lens)))

        step = graphed(decode) if graphs and tokens.is_cuda else decode
        for _ in range(count - 1):
            with torch.cuda.device_of(tokens):
                step()
            yield tokens.tolist()


def graphed(step: Callable[[], None]) -> Callable[[], None]:
    """`step`, which changes its tensors in place, run once as it is and after that from a CUDA graph."""
    graph, captured = torch.cuda.CUDAGraph(), False

    def run() -> None:
        nonlocal captured
        if captured:
            graph.replay()
            return
        with registry.use(graph_safe=True):  # so that the first run builds the kernels that the capture needs
            step()
            with torch.cuda.graph(graph):
                step()
        captured = True

    return run


def load(name: str, dtype: torch.dtype) -> tuple[Any, Any]:
    """A model and its tokenizer. Raises for a model that `Decoder` would run wrongly."""
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    if config.model_type not in MODEL_TYPES:
        raise ValueError(f"its model_type is {config.model_type}, not one of {', '.join(MODEL_TYPES)}")
    if config.hidden_act != "silu":
        raise ValueError(f"its hidden_act is {config.hidden_act}, not silu")
    if getattr(config, "quantization_config", None):
        raise ValueError("its weights are quantised")
    loader: Any = transformers.AutoModelForCausalLM
    model, loading = loader.from_pretrained(name, dtype=dtype, output_loading_info=True)
    if loading["missing_keys"]:
        raise ValueError(f"its weights lack {min(loading['missing_keys'])}")
    return model, transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)


def encode(tokenizer: Any, prompt: str) -> list[int]:
    if tokenizer.chat_template is None:
        return list(tokenizer(prompt).input_ids)
    chat = [{"role": "user", "content": prompt}]
    return list(tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False))


class Dtype(StrEnum):
    float32 = "float32"
    float16 = "float16"
    bfloat16 = "bfloat16"


def main(
    model: Annotated[str, typer.Option(help="A name on the Hugging Face Hub, or a folder.")] = (
        "HuggingFaceTB/SmolLM2-135M-Instruct"
    ),
    prompt: Annotated[list[str] | None, typer.Option(help="Repeat it for a batch.")] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1)] = 64,
    dtype: Annotated[Dtype, typer.Option(case_sensitive=False)] = Dtype.float32,
    device: Annotated[str, typer.Option()] = "cuda" if torch.cuda.is_available() else "cpu",
    graphs: Annotated[bool, typer.Option(help="On a GPU, decode from a CUDA graph.")] = True,
) -> None:
    """Answer each prompt greedily; then print the backends that ran, and the speed."""
    texts = prompt or ["What is the capital of France?", "In two sentences, why is the sky blue?"]
    transformers.logging.set_verbosity_error()
    try:
        registry.get("paged_attention", device=device, dtype=dtype)  # fails now, not after a download
        source, tokenizer = load(model, getattr(torch, dtype))
        decoder = Decoder(source.to(device))
    except Exception as error:  # a damaged or foreign checkpoint can raise anything
        sys.exit(f"error: cannot run {model}: {' '.join(str(error).split())}")
    end = source.generation_config.eos_token_id
    stop = end if isinstance(end, list) else [end]
    del source  # the decoder has its own, fused copy of most weights
    prompts = [encode(tokenizer, text) for text in texts]

    try:
        decoder.generate(prompts, min(2, max_new_tokens), stop, graphs)  # builds the kernels, off the clock
        start = time.perf_counter()
        answers = decoder.generate(prompts, max_new_tokens, stop, graphs)
        seconds = time.perf_counter() - start
    except (OpregError, ValueError) as error:
        sys.exit(f"error: {error}")

    for text, answer in zip(texts, answers, strict=True):
        print(f"> {text}\n{tokenizer.decode(answer, skip_special_tokens=True)}\n")
    for served in registry.report():
        print(f"{served.op}: {served.backend} ({served.device}, {served.dtype})")
    count = sum(map(len, answers))
    print(f"{count} tokens in {seconds:.2f} s: {count / seconds:.1f} tokens/s")


if __name__ == "__main__":
    typer.run(main)
