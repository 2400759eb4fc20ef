"""What the plug-in leaves to vLLM is what vLLM alone would build, and the log says why."""

import logging
from types import SimpleNamespace

import pytest
import torch

from opreg.engines import vllm as plugin


@pytest.fixture
def log(pretended_gpu, caplog, monkeypatch):
    """The plug-in's messages since the test began."""
    plugin.takes.cache_clear()
    monkeypatch.setattr(logging.getLogger("vllm.opreg"), "handlers", [caplog.handler])
    monkeypatch.setattr(logging.getLogger("vllm.opreg"), "propagate", False)
    return lambda: [each.getMessage() for each in caplog.records if each.name == "vllm.opreg"]


def is_served(layer):
    return layer._forward_method.__module__.startswith("opreg")


@pytest.mark.parametrize(
    ("needs", "sm", "cause"),
    [
        ({"kv_cache_dtype": "fp8_per_token_head"}, 9, "kv_cache_dtype not supported"),
        ({"kv_cache_dtype": "int8_per_token_head", "head_size": 80}, 9, "a multiple of 32"),
        ({"kv_cache_dtype": "float16"}, 9, "a float16 cache needs a float16 model"),
        ({"kv_cache_dtype": "fp8"}, 8, "only on Hopper"),
        ({"head_size": 512}, 9, "head_size not supported"),
        ({"use_mm_prefix": True}, 9, "multimodal"),
        ({"use_dcp": True}, 9, "DCP"),
        ({"use_kv_connector": True}, 9, "KV connector"),
        ({"use_batch_invariant": True}, 9, "batch invariance"),
        ({"use_rswa": True}, 9, "R-SWA"),
        ({"attn_type": "encoder", "has_sliding_window": True}, 9, "window of an encoder"),
        ({}, 7, "compute capability"),
        ({"use_mla": True, "head_size": 576}, 8, "compute capability"),
        ({"use_mla": True, "head_size": 576, "use_sparse": True}, 9, "sparse"),
        ({"use_mla": True, "head_size": 576, "use_batch_invariant": True}, 9, "batch invariance"),
        ({"use_mla": True, "head_size": 576, "has_sliding_window": True}, 9, "sliding window"),
    ],
)
def test_attention_that_opreg_does_not_serve_is_chosen_by_vllm(needs, sm, cause, log, monkeypatch):
    from vllm.platforms import cuda, current_platform, interface
    from vllm.v1.attention.selector import AttentionSelectorConfig

    monkeypatch.setattr(type(current_platform), "get_device_capability", lambda: interface.DeviceCapability(sm, 0))
    monkeypatch.setattr(cuda.CudaPlatformBase, "get_attn_backend_cls", lambda *arguments: arguments)
    needs = AttentionSelectorConfig(128, torch.bfloat16, "auto", None)._replace(**needs)
    for _ in range(2):
        assert current_platform.get_attn_backend_cls(None, needs, 8) == (None, needs, 8)
    (message,) = log()
    assert message.startswith("opreg leaves attention to vLLM")
    assert cause in message


def test_on_blackwell_attention_serves_only_a_user_who_asks(monkeypatch, log):
    from vllm.platforms import cuda, current_platform, interface
    from vllm.v1.attention.selector import AttentionSelectorConfig

    from opreg import registry
    from opreg.engines.vllm.attention import Backend

    capability = interface.DeviceCapability(10, 0)
    monkeypatch.setattr(type(current_platform), "get_device_capability", lambda: capability)
    needs = AttentionSelectorConfig(128, torch.bfloat16, "auto", None)
    assert Backend.validate_configuration(device_capability=capability, **needs._asdict()) == []  # if it is named
    monkeypatch.setattr(cuda.CudaPlatformBase, "get_attn_backend_cls", lambda *arguments: "vLLM's")
    with registry.use(prefer=[]):
        assert current_platform.get_attn_backend_cls(None, needs, 8) == "vLLM's"
    assert "on Blackwell" in log()[0]
    with registry.use(prefer=["cuda"]):
        assert current_platform.get_attn_backend_cls(None, needs, 8).startswith("opreg.")


@pytest.mark.parametrize(
    ("options", "backend"),
    [
        ({}, "OPREG"),
        ({"attention_config": {"backend": "TRITON_ATTN"}}, "TRITON_ATTN"),
        ({"attention_config": {"flash_attn_version": 2}}, "FLASH_ATTN"),
        ({"compilation": {"pass_config": {"fuse_attn_quant": True}}}, "FLASH_ATTN"),
    ],
)
def test_attention_that_the_config_names_or_fuses_is_vllms(engine, options, backend):
    from vllm.model_executor.layers.attention import Attention

    with engine(**options):
        assert Attention(4, 64, 1.0).attn_backend.get_name() == backend


def test_without_the_cuda_backend_attention_is_vllms_unless_the_user_prefers_another(engine, log, scratch_registry):
    from vllm.v1.attention.selector import get_attn_backend

    with engine(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: True)
        with scratch_registry.use(prefer=[]):
            assert get_attn_backend(64, torch.bfloat16, "auto").get_name() == "FLASH_ATTN"
        with scratch_registry.use(prefer=["triton"]):
            assert get_attn_backend(64, torch.bfloat16, "auto").get_name() == "OPREG"
    assert len(log()) == 1


@pytest.mark.parametrize("option", [{"use_alibi_sqrt": True, "alibi_slopes": [1.0] * 4}, {"chunk_lookback": 1}])
def test_a_layer_with_an_option_that_opreg_does_not_read_is_vllms(engine, option, log):
    from vllm.model_executor.layers.attention import Attention

    with engine(torch.float32):  # in which vLLM's own choice has these options
        layers = [Attention(4, 64, 1.0, prefix=str(i), **options) for i, options in enumerate([{}, option, {}])]
    assert [layer.attn_backend.get_name() for layer in layers] == ["OPREG", "TRITON_ATTN", "OPREG"]
    assert log() == [f"opreg leaves attention to vLLM: the layer has {next(iter(option))}."]


def test_a_layer_that_derives_a_backend_of_its_own_gets_vllms(engine):
    from vllm.model_executor.layers.attention import Attention
    from vllm.model_executor.models.whisper_causal import WhisperCausalAttentionWithBlockPooling as Pooling

    with engine():
        layers = Attention(4, 64, 1.0, prefix="plain"), Pooling(4, 64, 1.0, 4, block_pool_size=4)
    assert [layer.attn_backend.get_name() for layer in layers] == ["OPREG", "FLASH_ATTN"]


@pytest.mark.parametrize(("package", "is_ours"), [("vllm.models.beam", False), ("vllm.models.qwen3_5", True)])
def test_a_model_with_specialised_kernels_keeps_all_of_vllms(engine, package, is_ours):
    from vllm.model_executor.layers.activation import SiluAndMul
    from vllm.model_executor.layers.attention import Attention

    class Block(torch.nn.Module):
        __module__ = package

        def __init__(self):
            super().__init__()
            self.attention, self.gate = Attention(4, 64, 1.0), SiluAndMul()

    with engine():
        block = Block()
    assert (block.attention.attn_backend.get_name() == "OPREG") == is_served(block.gate) == is_ours


@pytest.mark.parametrize(
    ("change", "ours"),
    [
        ({}, "rms_norm fused_add_rms_norm rotary_embedding rotary_embedding_query_only"),
        ({"quant_config": object()}, "rotary_embedding rotary_embedding_query_only"),
        ({"cache_config": SimpleNamespace(cache_dtype="fp8")}, "rms_norm fused_add_rms_norm"),
        ({"model_config": "BeamForCausalLM"}, ""),
    ],
    ids=["plain", "quantised", "a float8 cache", "specialised"],
)
def test_the_irs_priorities_are_vllms_where_its_compiler_fuses(pretended_gpu, change, ours):
    from vllm import ModelRegistry
    from vllm.config import VllmConfig
    from vllm.platforms import current_platform

    if name := change.get("model_config"):
        change = {"model_config": SimpleNamespace(registry=ModelRegistry, architecture=name)}
    vars(config := VllmConfig()).update(change)
    priorities = vars(current_platform.get_default_ir_op_priority(config))
    assert {name for name, providers in priorities.items() if "opreg" in providers} == set(ours.split())


def build(name):
    from opreg.engines.vllm import layers

    rope = 64, 64, 32, 1e4, True
    arguments = {
        "GemmaRMSNorm": (64,),
        "MRotaryEmbedding": (*rope, torch.bfloat16, [12, 10, 10]),
        "DeepseekScalingRotaryEmbedding": (*rope, 4.0, torch.bfloat16),
    }
    return getattr(layers, name)(*arguments.get(name, ()))


def fusing(name):
    return {"compilation": {"pass_config": {name: True}}}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SiluAndMul", {"compilation": {"custom_ops": ["none", "+silu_and_mul"]}}),
        ("GeluAndMul", {"compilation": {"custom_ops": ["all", "-gelu_and_mul"]}}),
        ("MRotaryEmbedding", {"compilation": {"custom_ops": ["none", "+rotary_embedding"]}}),
        ("DeepseekScalingRotaryEmbedding", fusing("fuse_rope_kvcache_cat_mla")),
        ("MRotaryEmbedding", {"compilation": {"dynamic_shapes_config": {"type": "unbacked"}}}),
        ("GemmaRMSNorm", fusing("fuse_allreduce_rms")),
        ("GemmaRMSNorm", fusing("enable_qk_norm_rope_fusion")),
        ("GemmaRMSNorm", {"kernel_config": {"ir_op_priority": {"rms_norm": ["native"]}}}),
    ],
)
def test_a_layer_keeps_its_class_and_is_vllms_where_the_config_names_or_fuses_it(engine, name, options):
    with engine():
        ours = build(name)
    with engine(**options):
        theirs = build(name)
    assert type(ours) is type(theirs)
    assert type(ours).__module__.startswith("vllm.")
    assert (is_served(ours), is_served(theirs)) == (True, False)


@pytest.mark.parametrize("name", ["SiluAndMul", "GeluAndMul", "GemmaRMSNorm"])
def test_what_precedes_a_quantisation_is_vllms(engine, name, log):
    with engine() as config:
        config.quant_config = object()
        assert not any(is_served(build(name)) for _ in range(2))
    (message,) = log()
    assert f"leaves {name} to vLLM: in a quantised model" in message


def test_gemmas_norm_shows_the_compiler_vllms_operator_after_an_all_reduce(engine):
    from torch.fx.experimental.proxy_tensor import make_fx
    from vllm import ir

    with engine() as config, ir.enable_torch_wrap(True):
        config.parallel_config.tensor_parallel_size = 2
        graph = make_fx(build("GemmaRMSNorm"))(torch.ones(2, 64), torch.ones(2, 64)).graph
    assert ir.ops.fused_add_rms_norm.torch_op in {node.target for node in graph.nodes}


@pytest.mark.parametrize(("is_invariant", "backends"), [(False, ("OPREG_MLA", "OPREG")), (True, ("TRITON_MLA", "own"))])
def test_mlas_prefill_goes_where_its_decode_goes(engine, is_invariant, backends, monkeypatch):
    from vllm.model_executor.layers.attention import MLAAttention
    from vllm.platforms import Platform

    class Own(SimpleNamespace):
        get_name = staticmethod(lambda: "own")

    monkeypatch.setattr(Platform, "get_mla_prefill_backend_cls", lambda _: Own)
    with engine(compilation={"custom_ops": ["none"]}), pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_BATCH_INVARIANT", str(int(is_invariant)))
        layer = MLAAttention(16, 0.1, 128, 64, 128, None, 512, torch.nn.Linear(1, 1))
    assert (layer.attn_backend.get_name(), layer.prefill_backend.get_name()) == backends


def test_a_machine_without_an_nvidia_gpu_runs_on_vllm(log, monkeypatch):
    monkeypatch.setattr("vllm.platforms.cuda_platform_plugin", lambda: None)
    assert plugin.choose_platform() is None
    assert "needs an NVIDIA GPU" in log()[0]


def test_another_platform_plugin_is_not_displaced(log, monkeypatch):
    others = {"opreg": plugin.choose_platform, "idle": lambda: None, "vendor": lambda: "vendor.Platform"}
    monkeypatch.setattr("vllm.plugins.load_plugins_by_group", lambda _: others)
    assert plugin.choose_platform() is None
    assert "vendor is active" in log()[0]
