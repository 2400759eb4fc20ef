"""vLLM's own model classes on the plug-in, against transformers. `make test-vllm` runs this file.

vLLM is told that it has an H100, but gets CPU tensors, on which none of its own kernels can run. These tests stand in
for its scheduler and model runner. with_gpu.py runs the whole engine.
"""

import ctypes
import inspect
import subprocess
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from engines.vllm_plugin import models
from opreg import ConfigError, PagedBatch, registry

BLOCK = 16
# What vLLM's library links to. Each answers CUDA_ERROR_NO_DEVICE.
CALLS = "cuGetProcAddress_v2", "cuPointerGetAttribute", "cuTensorMapEncodeTiled"
DRIVER = "".join(f"int {name}() {{ return 100; }}" for name in CALLS)


@pytest.fixture(scope="module", autouse=True)
def _pretended_gpu(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    build = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-xc", "-", "-o", folder / "libcuda.so.1"]
    subprocess.run(build, input=DRIVER, text=True, check=True)
    ctypes.CDLL(folder / "libcuda.so.1")
    gpu = SimpleNamespace(name="H100", major=9, minor=0, total_memory=80 << 30, multi_processor_count=132)
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (models.ENVIRONMENT | {"VLLM_USE_OPREG": "1"}).items():
            patch.setenv(name, value)
        patch.setattr(torch.cuda, "get_device_properties", lambda *_: gpu)
        patch.setattr("vllm.platforms.cuda_platform_plugin", lambda: "pretended")
        patch.setattr("vllm.platforms.current_platform.dispatch_key", "CPU")  # of the operators that vLLM defines
        patch.setattr("vllm.model_executor.models.registry._run_in_subprocess", lambda function: function())
        patch.setattr("vllm.model_executor.layers.attention.mla_attention.PIN_MEMORY", False)
        from vllm import distributed
        from vllm.config import VllmConfig, set_current_vllm_config
        from vllm.platforms import current_platform

        with set_current_vllm_config(VllmConfig()), mock.patch.object(current_platform, "is_cuda_alike", bool):
            distributed.init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
            distributed.initialize_model_parallel()
        yield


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
            spec = cache.spec
            width = spec.head_size + (0 if layer.get_attn_backend().is_mla() else spec.head_size_v)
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
@pytest.mark.parametrize("family", [name for name in models.FAMILIES if name != "modernbert"])
def test_a_decoder_equals_transformers_through_a_prefill_a_mixed_step_and_a_decode(family, cache, share, tmp_path):
    model, texts = Model(family, tmp_path, kv_cache_dtype=cache), torch.randint(5, models.VOCABULARY, (2, 220))
    for spans in ([(0, 20), (0, 150)], [(20, 21), (150, 200)], [(21, 22), (200, 201)]):
        assert_close(model.step(texts, spans, padding=3), model.expected(texts, spans), share)


@pytest.mark.parametrize("family", ["qwen3", "gemma2"])
def test_a_model_that_vllm_compiles_equals_transformers(family, scratch_registry, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    model = Model(family, tmp_path, enforce_eager=False, optimization_level=0, compilation_config={"mode": 3})
    texts = torch.randint(5, models.VOCABULARY, (2, 60))
    for spans in ([(0, 20), (0, 50)], [(20, 21), (50, 51)]):
        assert_close(model.step(texts, spans), model.expected(texts, spans), 0.04)
    assert {each.op for each in scratch_registry.report()} >= {"rope", "add_rms_norm", "act_and_mul"}


def test_an_encoder_with_two_sided_windows_equals_transformers(tmp_path):
    model, spans = Model("modernbert", tmp_path), [(0, 70), (0, 9)]
    texts = [torch.randint(5, models.VOCABULARY, (end,)) for _, end in spans]
    assert_close(model.step(texts, spans, padding=3), model.expected(texts, spans))


@pytest.mark.parametrize(
    ("family", "operators"),
    [
        ("llama", "kv_cache_write paged_attention rms_norm act_and_mul"),
        ("qwen3", "rope add_rms_norm"),
        ("qwen2_vl", "mrope"),
        ("deepseek", "rope mla_cache_write attention paged_attention"),
    ],
)
def test_the_report_shows_what_ran(family, operators, scratch_registry, tmp_path):
    Model(family, tmp_path).step(torch.randint(5, models.VOCABULARY, (2, 150)), [(0, 2), (0, 150)])
    assert {each.op for each in registry.report()} >= set(operators.split())


def test_a_cache_that_opreg_cannot_read_is_refused_at_start_up(tmp_path):
    with pytest.raises(ConfigError, match=r"kv_cache_dtype not supported.*--attention-backend"):
        Model("llama", tmp_path, kv_cache_dtype="int8_per_token_head")


def test_a_backend_that_the_user_names_is_kept(tmp_path):
    from vllm.platforms import current_platform
    from vllm.v1.attention.backends.registry import AttentionBackendEnum
    from vllm.v1.attention.selector import AttentionSelectorConfig

    needs = AttentionSelectorConfig(128, torch.float16, "auto", None)
    assert "Triton" in current_platform.get_attn_backend_cls(AttentionBackendEnum.TRITON_ATTN, needs)


@pytest.mark.parametrize("interleaved", [False, True])
def test_mrope_with_three_different_axes_equals_vllms(interleaved):
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.model_executor.layers.rotary_embedding.mrope import MRotaryEmbedding
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    with set_current_vllm_config(VllmConfig()):
        layer = MRotaryEmbedding(128, 128, 64, 1e4, True, torch.float32, [24, 20, 20], interleaved)
    arguments = torch.randint(64, (3, 9)), torch.randn(9, 512), torch.randn(9, 128)
    assert type(layer).__module__.startswith("opreg")
    torch.testing.assert_close(layer(*arguments), layer.forward_native(*arguments))


@pytest.mark.parametrize("longest", [64, 256])
def test_long_rope_takes_the_table_that_the_longest_sequence_needs(longest, monkeypatch):
    from vllm.model_executor.layers.rotary_embedding import phi3_long_rope_scaled_rope as module
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    config = SimpleNamespace(model_config=SimpleNamespace(max_model_len=longest))
    monkeypatch.setattr(module, "get_current_vllm_config", lambda: config)
    layer = module.Phi3LongRoPEScaledRotaryEmbedding(2, 2, 256, 64, 1e4, True, torch.float32, [1.0], [4.0], 1.0, 1.0)
    query, _ = layer(torch.tensor([3]), torch.tensor([[1.0, 0.0]]), torch.zeros(1, 2))
    angle = torch.tensor(3 / (4 if longest > 64 else 1))
    torch.testing.assert_close(query[0], torch.stack([angle.cos(), angle.sin()]))
    assert layer.forward.__module__.startswith("opreg")


def test_each_override_takes_the_arguments_that_vllm_declares():
    from opreg.engines.vllm import attention, mla, platform

    classes = [each for module in (attention, mla, platform) for each in vars(module).values() if inspect.isclass(each)]
    ours = [each for each in classes if each.__module__.startswith("opreg.engines")]
    assert len(ours) >= 8
    for each in ours:
        assert not inspect.isabstract(each)
        for name in vars(each).keys() & set(dir(each.__base__)):
            if inspect.isroutine(method := getattr(each, name)) and not name.startswith("__"):
                declared = inspect.signature(getattr(each.__base__, name)).parameters
                inspect.signature(method).bind(*declared)


def test_the_switch_names_a_compiled_model():
    from vllm import envs

    assert "VLLM_USE_OPREG" in envs.compile_factors()
