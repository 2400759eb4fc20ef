"""vLLM's own model classes on the plug-in, against transformers.

None of vLLM's own kernels can run on CPU tensors. These tests stand in for its scheduler and model runner, and
with_gpu.py runs the whole engine.
"""

from dataclasses import replace

import pytest
import torch

from engines.vllm_plugin import models
from opreg import PagedBatch, cli, registry
from opreg.core import machine, tracing
from opreg.runtime.dispatch.dispatcher import Dispatcher
from opreg.runtime.dispatch.state import state
from opreg_cuda import nvcc

BLOCK = 16

pytestmark = pytest.mark.usefixtures("pretended_gpu")


class Model:
    def __init__(self, family, folder, **options):
        from vllm import EngineArgs
        from vllm.config import set_current_vllm_config
        from vllm.model_executor.model_loader import get_model

        self.reference = models.save(family, folder)
        options = models.engine_options(family) | {"enforce_eager": True, "block_size": BLOCK} | options
        self.config = EngineArgs(str(folder), **options).create_engine_config()
        self.config.device_config.device = torch.device("cpu")
        self.config.kernel_config.ir_op_priority.set_default()
        with set_current_vllm_config(self.config):
            self.module = get_model(vllm_config=self.config)
            self.layers = self.config.compilation_config.static_forward_context
            self.builders = {name: self.attach(name, layer) for name, layer in self.layers.items()}

    def attach(self, name, layer):
        spec = None
        if cache := layer.get_kv_cache_config(self.config):
            spec = layer.get_attn_backend().customize_spec(cache.spec)
            width = spec.state_content_size_bytes // spec.dtype.itemsize
            layer.bind_kv_cache(torch.zeros(64, BLOCK, spec.num_kv_heads, width, dtype=spec.dtype).transpose(1, 2))
        return layer.get_attn_backend().get_builder_cls()(spec, [name], self.config, torch.device("cpu"))

    def step(self, texts, spans, padding=0):
        """The last hidden states of tokens `start` to `end` of each text."""
        from vllm.forward_context import set_forward_context
        from vllm.v1.attention.backend import CommonAttentionMetadata

        tokens = torch.cat([text[start:end] for text, (start, end) in zip(texts, spans, strict=True)])
        blocks = [list(range(62 - i, 0, -len(texts))) for i in range(len(texts))]
        batch = PagedBatch.from_lists(blocks, [end for _, end in spans], [end - start for start, end in spans])
        positions, slots = batch.locate(len(tokens) + padding, BLOCK)
        starts = torch.tensor([0] + [end - start for start, end in spans]).cumsum(0).int()
        sizes = len(texts), len(tokens), batch.max_q_len, batch.max_kv_len
        common = CommonAttentionMetadata(starts, starts, batch.kv_lens, *sizes, batch.block_table, slots)
        common.seq_lens_cpu_upper_bound = batch.kv_lens
        metadata = {name: builder.build(0, common) for name, builder in self.builders.items()}
        if self.config.model_config.uses_mrope:
            positions = positions.expand(3, -1)
        with set_forward_context(metadata, self.config, slot_mapping=dict.fromkeys(metadata, slots)), torch.no_grad():
            return self.module(torch.nn.functional.pad(tokens, (0, padding)), positions)[: len(tokens)].float()

    @torch.no_grad()
    def expected(self, texts, spans):
        states = [self.reference.base_model(text[None]).last_hidden_state[0] for text in texts]
        return torch.cat([each[start:end] for each, (start, end) in zip(states, spans, strict=True)])


def assert_close(actual, expected, share=0.01):
    assert (actual - expected).norm(dim=-1).div(expected.norm(dim=-1)).max() < share


@pytest.mark.parametrize(("cache", "share"), [("auto", 0.04), ("fp8", 0.2)])
@pytest.mark.parametrize(
    "family", [name for name in models.FAMILIES if name not in models.ENCODERS + models.NEED_THE_ENGINE]
)
def test_a_decoder_equals_transformers_through_a_prefill_a_mixed_step_and_a_decode(family, cache, share, tmp_path):
    model, texts = Model(family, tmp_path, kv_cache_dtype=cache), torch.randint(5, models.VOCABULARY, (2, 220))
    for spans in ([(0, 20), (0, 150)], [(20, 21), (150, 200)], [(21, 22), (200, 201)]):
        assert_close(model.step(texts, spans, padding=3), model.expected(texts, spans), share)


@pytest.mark.parametrize(
    ("cache", "share"), [("int8_per_token_head", 0.04), ("k8v4", 0.3), ("int4_per_token_head", 0.5)]
)
@pytest.mark.parametrize("family", ["qwen3", "gemma2"])
def test_a_decoder_on_a_small_cache_stays_near_transformers(family, cache, share, tmp_path):
    model, texts = Model(family, tmp_path, kv_cache_dtype=cache), torch.randint(5, models.VOCABULARY, (2, 220))
    for spans in ([(0, 20), (0, 150)], [(20, 21), (150, 200)], [(21, 22), (200, 201)]):
        assert_close(model.step(texts, spans, padding=3), model.expected(texts, spans), share)


@pytest.mark.parametrize("cache", ["int8_per_token_head", "int4_per_token_head"])
def test_a_small_cache_has_the_page_size_of_vllms_own(cache, tmp_path):
    from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend

    model = Model("qwen3", tmp_path, kv_cache_dtype=cache)
    for layer in model.layers.values():
        spec = layer.get_kv_cache_config(model.config).spec
        assert layer.get_attn_backend().get_name() == "OPREG"
        assert layer.get_attn_backend().customize_spec(spec) == TritonAttentionBackend.customize_spec(spec)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (1, 0, 2, 3)])
def test_the_keys_and_values_of_a_page_fill_just_its_bytes(order):
    from opreg.engines.vllm import formats

    layers = torch.zeros(2, *((5, 3, BLOCK, 68 + 36)[dim] for dim in order), dtype=torch.uint8)
    pages = layers[1].permute(order)
    for cache in formats.caches_in(pages, "k8v4", 64):
        cache[2] += 1
    assert (pages[2] == 1).all() and layers.sum() == pages[2].numel()


@pytest.mark.parametrize(
    ("family", "rope"), [("qwen3", "rope"), ("gemma2", "rope"), ("mrope", "mrope"), ("deepseek", "rope")]
)
def test_a_model_that_vllm_compiles_equals_transformers(family, rope, scratch_registry, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    model = Model(family, tmp_path, enforce_eager=False, optimization_level=0, compilation_config={"mode": 3})
    texts = torch.randint(5, models.VOCABULARY, (2, 60))
    for spans in ([(0, 20), (0, 50)], [(20, 21), (50, 51)]):
        assert_close(model.step(texts, spans), model.expected(texts, spans), 0.04)
    assert {each.op for each in scratch_registry.report()} >= {rope, "add_rms_norm", "act_and_mul"}


@pytest.mark.parametrize("family", models.ENCODERS)
def test_an_encoder_equals_transformers(family, tmp_path):
    model, spans = Model(family, tmp_path), [(0, 70), (0, 9)]
    texts = [torch.randint(5, models.VOCABULARY, (end,)) for _, end in spans]
    assert_close(model.step(texts, spans, padding=3), model.expected(texts, spans))


@pytest.mark.parametrize(
    ("family", "operators"),
    [
        ("llama", "kv_cache_write paged_attention rms_norm act_and_mul"),
        ("qwen3", "rope add_rms_norm"),
        ("mrope", "mrope"),
        ("deepseek", "rope mla_cache_write attention paged_attention"),
    ],
)
def test_the_report_shows_what_ran(family, operators, scratch_registry, tmp_path):
    Model(family, tmp_path).step(torch.randint(5, models.VOCABULARY, (2, 150)), [(0, 2), (0, 150)])
    assert {each.op for each in registry.report()} >= set(operators.split())


@pytest.mark.parametrize(
    ("family", "cache", "options"),
    [
        ("qwen3", "auto", []),
        ("qwen3", "k8v4", ["--kv-format", "k8v4"]),
        ("gemma2", "fp8", ["--cache-dtype", "float8_e4m3fn"]),
        ("deepseek", "auto", []),
    ],
)
def test_warmup_for_a_gpu_builds_all_that_vllm_calls(family, cache, options, tmp_path, monkeypatch):
    state.forget()
    calls, builds, real_build = [], set(), Dispatcher._build
    monkeypatch.setattr(nvcc, "load", lambda _, *build: builds.add(repr(build)))
    with monkeypatch.context() as patch:
        patch.setattr(Dispatcher, "_build", lambda *given: calls.append(given) or real_build(*given))
        model, texts = Model(family, tmp_path, kv_cache_dtype=cache), torch.randint(5, models.VOCABULARY, (2, 220))
        for spans in ([(0, 20), (0, 150)], [(20, 21), (150, 200)], [(21, 22), (200, 201)]):
            model.step(texts, spans)
    with machine.imagining(machine.KNOWN_GPUS["h100"]), registry.use(prefer=[]):
        for dispatcher, _, on_cpu in calls:
            call = replace(tracing.plain(on_cpu), device=torch.device("cuda", 0))
            if (chosen := dispatcher.selector.demand(state.policy(), call)).backend == "cuda":
                chosen.bind(call)
    needed, dtype = builds.copy(), models.engine_options(family)["dtype"]
    builds.clear()
    with registry.use(prefer=[]):
        options = ["--gpu", "h100", "--model-config", str(tmp_path), "--dtype", dtype, *options]
        cli.app(["warmup", *options], standalone_mode=False)
    assert len(needed) >= 4
    assert needed <= builds
