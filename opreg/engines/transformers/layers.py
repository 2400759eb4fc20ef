"""Running a model's RMSNorms and gates on opreg's operators, where their code is that of a known class.

Such a module gets a subclass of its class. It keeps its parameters and hooks. It runs on opreg only inside the call of
a model whose attention does, and not in a compiled graph, where the compiler fuses its own code with its neighbours.
"""

import inspect
from contextlib import suppress
from functools import cache, lru_cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized
from transformers import PreTrainedModel, activations
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssRMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.phi3.modeling_phi3 import Phi3MLP

from opreg.core.dtypes import FLOATS
from opreg.core.errors import InvalidInputError, NoBackendError
from opreg.core.validation import is_plain
from opreg.engines.transformers import scope
from opreg.engines.transformers.subclass import Mixin, blank, subclass
from opreg.runtime.operators import act_and_mul, rms_norm

DECLINED = InvalidInputError, NoBackendError  # as under a strict config whose backends have only attention
ACTIVATIONS: dict[type, Any] = {
    nn.SiLU: "silu",
    activations.SiLUActivation: "silu",
    activations.GELUActivation: "gelu",
    activations.GELUTanh: "gelu_tanh",
}


class _Swapped(Mixin):
    opreg_methods: tuple[str, ...] = ("forward",)  # which hold their arithmetic
    opreg_was_on = False  # a checkpoint must recompute what the forward pass computed

    @staticmethod
    def opreg_known() -> tuple[type, ...]:
        """The classes whose code it stands for."""
        raise NotImplementedError

    @classmethod
    def opreg_fits(cls, module: nn.Module) -> bool:
        return all(_has_method_of(module, cls.opreg_known(), name) for name in cls.opreg_methods)

    def _is_on(self, x: Tensor) -> bool:
        if torch.compiler.is_compiling():
            return False
        if (call := scope.current()) is not None:
            vars(self)["opreg_was_on"] = call.is_opreg
        elif scope.backward_id() is None:
            vars(self)["opreg_was_on"] = False
        is_served = self.opreg_was_on and isinstance(x, Tensor) and x.dtype in FLOATS and is_plain(x)  # fx has proxies
        return is_served and self._is_unpatched()

    def _is_unpatched(self) -> bool:
        """The class may have been patched since `apply`, as libraries of kernels do."""
        return _is_method_of(getattr(super().forward, "__func__", None), self.opreg_known(), "forward")

    def __prepare_scriptable__(self) -> nn.Module:
        """torch.jit.script gets the module under its own class."""
        module: nn.Module = object.__new__(type(self).__bases__[1])
        vars(module).update(vars(self))
        return module


class _Norm(_Swapped):
    opreg_known: Any = staticmethod(lambda: (LlamaRMSNorm, GptOssRMSNorm))
    weight: Tensor
    eps_name, weight_offset = "variance_epsilon", 0.0

    def forward(self, hidden_states: Tensor) -> Any:
        x, weight = hidden_states, self.weight
        if self._is_on(x) and weight.dtype == x.dtype and weight.shape == x.shape[-1:] and is_plain(weight):
            with suppress(*DECLINED):
                return rms_norm(x, weight, getattr(self, self.eps_name), weight_offset=self.weight_offset)
        return super().forward(x)


class _GemmaNorm(_Norm):
    opreg_known, opreg_methods = staticmethod(lambda: (GemmaRMSNorm,)), ("forward", "_norm")
    eps_name, weight_offset = "eps", 1.0

    def _is_unpatched(self) -> bool:
        norm = getattr(self._norm, "__func__", None)
        return super()._is_unpatched() and _is_method_of(norm, self.opreg_known(), "_norm")

    def forward(self, x: Tensor) -> Any:  # Gemma's name for the argument
        return super().forward(x)


class _GatedNorm(_Swapped):
    weight: Tensor
    variance_epsilon: float

    @staticmethod
    @cache
    def opreg_known() -> tuple[type, ...]:
        """Imported only when needed, since their files import flash-linear-attention if it is there."""
        names = "Qwen3NextRMSNormGated", "KimiLinearRMSNormGated"
        files = (f"transformers.models.{name}.modeling_{name}" for name in ("qwen3_next", "kimi_linear"))
        pairs = zip(files, names, strict=True)
        return tuple(getattr(import_module(file), name) for file, name in pairs if find_spec(file.rpartition(".")[0]))

    @classmethod
    def opreg_fits(cls, module: nn.Module) -> bool:
        return type(module).__name__.endswith("RMSNormGated") and super().opreg_fits(module)

    def forward(self, hidden_states: Tensor, gate: Tensor) -> Any:
        x, activation = hidden_states, getattr(self, "activation", "silu")
        if self._is_on(x) and is_plain(self.weight) and gate is not None:
            with suppress(*DECLINED):
                return rms_norm(x, self.weight, self.variance_epsilon, gate=gate, gate_activation=activation)  # type: ignore[arg-type]
        return super().forward(x, gate)


class _GatedMLP(_Swapped):
    opreg_known = staticmethod(lambda: (Phi3MLP,))
    gate_up_proj: nn.Module
    down_proj: nn.Module
    activation_fn: nn.Module

    def forward(self, hidden_states: Tensor) -> Any:
        function = self.activation_fn
        activation = ACTIVATIONS.get(type(function))
        if not activation or not self._is_on(hidden_states) or function._forward_hooks or function._forward_pre_hooks:
            return super().forward(hidden_states)
        gate_up = self.gate_up_proj(hidden_states)
        try:
            gated = act_and_mul(gate_up, activation)
        except DECLINED:
            gate, up = gate_up.chunk(2, dim=-1)
            gated = function(gate) * up
        return self.down_proj(gated)


def swap_layers(model: PreTrainedModel) -> None:
    for module in model.modules():
        if is_parametrized(module):  # removing a parametrization restores the first base class
            continue
        own_class: type = type(module)
        for ours in (_Norm, _GemmaNorm, _GatedNorm, _GatedMLP):
            if ours.opreg_fits(module):
                module.__class__ = subclass(ours, own_class)


def _has_method_of(module: nn.Module, known: tuple[type, ...], name: str) -> bool:
    own = inspect.getattr_static(module, name, None)
    return inspect.isfunction(own) and name not in vars(module) and _is_method_of(own, known, name)


@lru_cache(1024)
def _is_method_of(own: object, known: tuple[type, ...], name: str) -> bool:
    """Whether it runs the same instructions on the same names and constants as that of an unpatched known class."""
    if not inspect.isfunction(own) or own.__closure__:
        return False
    parts = ("co_code", "co_names", "co_consts", "co_varnames", "co_argcount")
    return any(
        theirs.__module__.startswith("transformers.models.")
        and all(getattr(own.__code__, part) == getattr(theirs.__code__, part) for part in parts)
        for theirs in (getattr(each, name) for each in known)
    )


_blank = blank  # its name in the pickles of 0.2.0
