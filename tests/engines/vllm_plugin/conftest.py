"""vLLM's Python on CPU tensors. It is told that it has an H100, and its compiled libraries are empty stand-ins."""

import sys
from contextlib import contextmanager
from types import ModuleType, SimpleNamespace
from unittest import mock

import pytest
import torch

LIBRARIES = "vllm._C_stable_libtorch", "vllm.vllm_flash_attn._vllm_fa2_C"
# What layers and compiler passes look up in those libraries. None can be called.
KERNELS = """
    silu_and_mul gelu_and_mul gelu_tanh_and_mul rotary_embedding fused_qk_norm_rope fused_add_rms_norm
    static_scaled_fp8_quant dynamic_scaled_fp8_quant dynamic_per_token_scaled_fp8_quant per_token_group_fp8_quant
    silu_and_mul_quant silu_and_mul_per_block_quant rms_norm_static_fp8_quant fused_add_rms_norm_static_fp8_quant
    rms_norm_dynamic_per_token_quant rms_norm_per_block_quant rms_norm
"""
QUESTIONS = "cutlass_scaled_mm_supports_fp8", "cutlass_scaled_mm_supports_block_fp8"


@pytest.fixture(scope="session")
def pretended_gpu(tmp_path_factory):
    from engines.vllm_plugin import models

    folder = tmp_path_factory.mktemp("vllm")
    gpu = SimpleNamespace(name="H100", major=9, minor=0, total_memory=80 << 30, multi_processor_count=132)
    settings = {"VLLM_USE_OPREG": "1", "VLLM_CACHE_ROOT": str(folder), "OPREG_PREFER": "torch"}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (models.ENVIRONMENT | settings).items():
            patch.setenv(name, value)
        for name in LIBRARIES:
            patch.setitem(sys.modules, name, ModuleType(name))
        for name in KERNELS.split():
            torch.library.define(f"_C::{name}", "() -> ()")
        for name in QUESTIONS:
            patch.setattr(torch.ops._C, name, lambda *_: False, raising=False)
        patch.setattr(torch.cuda, "get_device_properties", lambda *_: gpu)
        patch.setattr(torch.accelerator, "empty_cache", lambda: None)
        patch.setattr(torch.accelerator, "memory_stats", lambda *_: {})
        patch.setattr(torch.accelerator, "max_memory_allocated", lambda: 0)
        patch.setattr("vllm.platforms.cuda_platform_plugin", lambda: "pretended")
        patch.setattr("vllm.platforms.current_platform.dispatch_key", "CPU")  # of the operators that vLLM defines
        patch.setattr("vllm.model_executor.models.registry._run_in_subprocess", lambda function: function())
        patch.setattr("vllm.model_executor.layers.attention.mla_attention.PIN_MEMORY", False)
        patch.setattr("vllm.utils.torch_utils.PIN_MEMORY", False)
        from vllm import distributed, plugins
        from vllm.config import VllmConfig, set_current_vllm_config
        from vllm.platforms import current_platform

        plugins.load_general_plugins()
        with set_current_vllm_config(VllmConfig()), mock.patch.object(current_platform, "is_cuda_alike", bool):
            distributed.init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
            distributed.initialize_model_parallel()
        yield


@pytest.fixture
def engine(pretended_gpu):
    """`with engine(**options) as config` builds layers as an uncompiled engine with those options would."""
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.utils.torch_utils import set_default_torch_dtype

    @contextmanager
    def configured(dtype=torch.bfloat16, compilation=(), **options):
        config = VllmConfig(compilation_config={"mode": 0, **dict(compilation)}, **options)
        priorities = config.kernel_config.ir_op_priority.set_priority()
        with set_current_vllm_config(config), set_default_torch_dtype(dtype), priorities, torch.no_grad():
            yield config

    return configured
