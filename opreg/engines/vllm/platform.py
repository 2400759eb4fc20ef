"""vLLM's CUDA platform, with opreg wherever it serves and the user has not named another kernel.

vLLM imports this while it is still importing itself, so each method imports what it needs.
"""

from dataclasses import asdict
from importlib import import_module
from typing import Any

from vllm.platforms.cuda import CudaPlatform

from opreg.engines.vllm import takes


class OpregPlatform(CudaPlatform):
    @classmethod
    def get_attn_backend_cls(
        cls, selected_backend: Any, attn_selector_config: Any, num_heads: int | None = None
    ) -> Any:
        from opreg.engines.vllm import attention, declines, mla

        if selected_backend is None:
            backend = mla.Backend if attn_selector_config.use_mla else attention.Backend
            needs = attn_selector_config._asdict()
            capability = cls.get_device_capability()
            reasons = backend.validate_configuration(device_capability=capability, **needs)
            if takes("attention", "; ".join(reasons) or declines.any_attention(capability)):
                return ".".join(backend.full_cls_name())
        return super().get_attn_backend_cls(selected_backend, attn_selector_config, num_heads)

    @classmethod
    def get_mla_prefill_backend_cls(cls, mla_selector_config: Any) -> Any:
        """The prefill goes where the layer's decode went: vLLM's backends expect their own."""
        from opreg.engines.vllm import declines, mla

        if all(getattr(each.module, "attn_backend", None) is mla.Backend for each in declines.constructions()[:1]):
            return mla.Prefill
        return super().get_mla_prefill_backend_cls(mla_selector_config)

    @classmethod
    def import_ir_kernels(cls) -> None:
        super().import_ir_kernels()
        import_module("opreg.engines.vllm.kernels")

    @classmethod
    def get_default_ir_op_priority(cls, vllm_config: Any) -> Any:
        from opreg.engines.vllm import kernels

        priority = super().get_default_ir_op_priority(vllm_config)
        for name, providers in asdict(priority).items():
            if name in kernels.DECLINES and takes(name, kernels.DECLINES[name](vllm_config)):
                setattr(priority, name, [kernels.PROVIDER, *providers])
        return priority
