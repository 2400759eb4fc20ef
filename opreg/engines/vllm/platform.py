"""vLLM's CUDA platform, with opreg wherever the user has not named another kernel.

vLLM imports this while it is still importing itself, so each method imports what it needs.
"""

from dataclasses import asdict
from importlib import import_module
from typing import Any

from vllm.platforms.cuda import CudaPlatform

from opreg.core.errors import ConfigError
from opreg.engines.vllm import SWITCH


class OpregPlatform(CudaPlatform):
    @classmethod
    def get_attn_backend_cls(
        cls, selected_backend: Any, attn_selector_config: Any, num_heads: int | None = None
    ) -> Any:
        from opreg.engines.vllm import attention, mla

        if selected_backend is not None:
            return super().get_attn_backend_cls(selected_backend, attn_selector_config, num_heads)
        backend = mla.Backend if attn_selector_config.use_mla else attention.Backend
        needs = attn_selector_config._asdict()
        if reasons := backend.validate_configuration(device_capability=cls.get_device_capability(), **needs):
            raise ConfigError(
                f"opreg cannot serve this model's attention: {'; '.join(reasons)}. "
                f"Name one of vLLM's own with --attention-backend, or unset {SWITCH}."
            )
        return ".".join(backend.full_cls_name())

    @classmethod
    def get_mla_prefill_backend_cls(cls, mla_selector_config: Any) -> type:
        from opreg.engines.vllm import mla

        return mla.Prefill

    @classmethod
    def import_ir_kernels(cls) -> None:
        super().import_ir_kernels()
        import_module("opreg.engines.vllm.kernels")

    @classmethod
    def get_default_ir_op_priority(cls, vllm_config: Any) -> Any:
        from vllm.ir.op import IrOp

        from opreg.engines.vllm import kernels

        priority = super().get_default_ir_op_priority(vllm_config)
        for name, providers in asdict(priority).items():
            if kernels.PROVIDER in IrOp.registry[name].impls:
                setattr(priority, name, [kernels.PROVIDER, *providers])
        return priority
