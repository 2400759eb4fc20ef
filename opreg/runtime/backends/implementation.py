"""Backends, their implementations, and what each implementation claims to handle."""

import inspect
from collections.abc import Callable, Collection
from dataclasses import KW_ONLY, dataclass
from functools import cached_property, partial
from typing import Any

import torch

from opreg.core import tracing
from opreg.core.call import Call
from opreg.core.dtypes import EVERY_DTYPE, dtype_name
from opreg.core.errors import ConfigError, unknown
from opreg.core.forks import delaying_forks
from opreg.core.machine import is_device
from opreg.core.spec import OUT, OpSpec, is_typed_by_out

REFERENCE = "reference"
FIRST_BUILT_IN_RANK, DEFAULT_RANK = 10, 50


@dataclass(frozen=True)
class Backend:
    name: str
    rank: int = DEFAULT_RANK
    unavailable: Callable[[torch.device], str | None] | None = None
    version: Callable[[], str] | None = None
    failure: str | None = None  # why it could not be imported


def qualified(backend: str | None, variant: str | None) -> str | None:
    """Such as "cuda/decode"."""
    return backend if variant is None else f"{backend}/{variant}"


@dataclass(frozen=True, eq=False)
class Implementation:
    """One backend's function for one operator. `Registry.implement` explains the fields."""

    spec: OpSpec
    backend: str
    function: Callable[..., Any]
    _: KW_ONLY
    variant: str | None = None
    devices: Collection[str] | None = None
    dtypes: Collection[torch.dtype] = EVERY_DTYPE
    features: Collection[str] = ()
    graph_safe: bool = False
    same_bits: bool = False
    declines: Callable[[Call], str | None] | None = None
    prepare: Callable[[Call], Any] | None = None
    symbolic: bool = False
    marks_skips: bool = False

    def __post_init__(self) -> None:
        if fault := self._claims_fault() or self._signature_fault():
            raise ConfigError(f"cannot register {self.spec.name} for backend {self.backend!r}: {fault}")

    @property
    def name(self) -> str:
        return str(qualified(self.backend, self.variant))

    @property
    def package(self) -> str:
        return self.function.__module__.partition(".")[0]

    @property
    def function_name(self) -> str:
        return f"{self.function.__module__}.{getattr(self.function, '__qualname__', type(self.function).__name__)}"

    @cached_property
    def parameters(self) -> dict[str, inspect.Parameter]:
        """The function's parameters, without the one that receives what `prepare` returned."""
        return dict(list(inspect.signature(self.function).parameters.items())[1 if self.prepare else 0 :])

    def runs_on(self, device: torch.device) -> bool:
        return self.devices is None or device.type in self.devices

    def declines_all(self, device: torch.device, dtype: torch.dtype) -> str | None:
        """Why it serves no call on `device` in `dtype`."""
        if not self.runs_on(device):
            return f"runs on {', '.join(self.devices or ())}, not on {device.type}"
        dtypes = self.dtypes
        if dtypes is EVERY_DTYPE and dtype in self.spec.opt_in_dtypes:
            dtypes = [each for each in self.spec.dtypes if each not in self.spec.opt_in_dtypes]
        if dtype not in dtypes:
            return f"takes {', '.join(map(dtype_name, dtypes))}, not {dtype_name(dtype)}"
        return None

    def declines_call(self, call: Call) -> str | None:
        """Why it declines `call`, given that it serves the call's device and dtype."""
        for name, parameter in self.spec.signature.parameters.items():
            if name not in self.parameters and name != OUT and call.arguments[name] != parameter.default:
                return f"has no option {name}, and the call sets it to {call.arguments[name]!r}"
        if OUT not in self.parameters and is_typed_by_out(self.spec, call.arguments):
            return f"has no option {OUT}, whose dtype the result must have in this call"
        for feature, is_used in self.spec.all_features.items():
            if feature not in self.features and tracing.ask(is_used, call, self.spec.symbolic):
                return f"does not claim the feature {feature!r}, which the call needs"
        if call.capturing and not self.graph_safe:
            return "is not safe inside a CUDA graph"
        return tracing.ask(self.declines, call, self.symbolic) if self.declines else None

    @delaying_forks()
    def bind(self, call: Call) -> Callable[..., Any]:
        """Build what `call` needs; return a function of the operator's full signature for calls like it."""
        function = self.function
        if self.prepare:
            function = partial(function, self.prepare(call if self.symbolic else tracing.plain(call)))
        ours, theirs = self.parameters.values(), self.spec.signature.parameters.values()
        if [(p.name, p.kind) for p in ours] == [(p.name, p.kind) for p in theirs]:
            return function
        return self._adapter(function)

    @cached_property
    def _adapter(self) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
        """Gives the function the operator's signature. Like the call path, it is generated for speed."""
        bare = [p.replace(annotation=p.empty, default=p.empty) for p in self.spec.signature.parameters.values()]
        passed = (f"{name}={name}" for name in self.parameters)
        call = f"_function({', '.join(passed)})"
        if OUT in self.spec.signature.parameters and OUT not in self.parameters:
            call = f"_deliver({call}, {OUT})"
        source = f"lambda _function: lambda {str(inspect.Signature(bare))[1:-1]}: {call}"
        adapter: Callable[..., Any] = eval(compile(source, f"<opreg {self.name}>", "eval"), {"_deliver": _deliver})
        return adapter

    def _claims_fault(self) -> str | None:
        for claim in ("devices", "features"):
            if isinstance(value := getattr(self, claim), str):
                return f"{claim} must be a list, such as [{value!r}]"
        for device in self.devices or ():
            if not is_device(device) or torch.device(device).type != device:
                return f"devices holds {device!r}, but must hold device types, such as 'cuda' or 'cpu'"
        for dtype in () if self.dtypes is EVERY_DTYPE else self.dtypes:
            if dtype not in self.spec.dtypes:
                return f"dtypes holds {dtype!r}, but must hold {', '.join(map(str, self.spec.dtypes))}"
        for feature in self.features:
            if feature not in self.spec.all_features:
                return unknown("feature", feature, self.spec.all_features)
        return None

    def _signature_fault(self) -> str | None:
        declared = self.spec.signature.parameters
        for name, parameter in self.parameters.items():
            if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                return f"{parameter} is {parameter.kind.description}; name each option that you honour"
            if name not in declared:
                return unknown("parameter", name, declared)
            default = declared[name].default
            if parameter.default is not parameter.empty and parameter.default != default:
                needed = "no default" if default is parameter.empty else repr(default)
                return f"{name} defaults to {parameter.default!r}, but the operator has {needed}"
        for name, parameter in declared.items():
            is_needed = parameter.default is parameter.empty or name in self.spec.required
            if is_needed and name not in self.parameters:
                return f"it must take {name}"
        return None


def _deliver(result: Any, out: torch.Tensor | None) -> Any:
    if out is None:
        return result
    return (out.copy_(result[0]), *result[1:]) if isinstance(result, tuple) else out.copy_(result)
