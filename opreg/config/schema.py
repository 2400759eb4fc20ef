"""The config's keys, and the checks of their values."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar, get_args

import pydantic
import torch
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo

from opreg.core import machine
from opreg.core.call import Phase
from opreg.core.dtypes import dtype_name, parse_dtype
from opreg.core.errors import ConfigError, quoted, unknown

FORMAT_VERSION = 1
NO_PROFILE = "none"


@dataclass(frozen=True)
class Names:
    """What a config may refer to."""

    backend: Collection[str]  # also as backend/variant
    operator: Collection[str]
    with_phases: Collection[str]  # those of the operators
    dtypes: Collection[torch.dtype]


def _known(kind: str) -> AfterValidator:
    def check(name: str, info: ValidationInfo) -> str:
        known = getattr(info.context, kind)
        if name.strip().lower() not in known:
            raise ValueError(unknown(kind, name, known))
        return name.strip().lower()

    return AfterValidator(check)


def _device(name: object) -> str:
    plain = str(name).strip().lower()
    if not machine.is_device(plain):
        raise ValueError(unknown("device", str(name), ["cpu", "cuda", "mps", "xla", "xpu"]))
    return plain


def _dtype(name: Any, info: ValidationInfo) -> str:
    assert isinstance(info.context, Names)
    return dtype_name(parse_dtype(name, info.context.dtypes))


def _phase(name: object) -> str:
    if (plain := str(name).strip().lower()) not in get_args(Phase):
        raise ValueError(unknown("phase", name, get_args(Phase)))
    return plain


def _split(names: object) -> object:
    return [name for name in names.split(",") if name.strip()] if isinstance(names, str) else names


def _profile(value: object) -> object:
    if isinstance(value, str) and value.strip().lower() in ("", NO_PROFILE):
        return NO_PROFILE
    return str(value.absolute()) if isinstance(value, Path) else value


Backends = Annotated[tuple[Annotated[str, _known("backend")], ...], Field(fail_fast=True), BeforeValidator(_split)]


Sm = Annotated[int, Field(ge=10, le=999, strict=True)]  # 90 for compute capability 9.0


class _Table(BaseModel):
    model_config = ConfigDict(frozen=True)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _known_keys(cls, table: object) -> object:
        if not isinstance(table, Mapping):
            return table
        plain: dict[str, Any] = {}
        for key, value in table.items():
            name = str(key).lower().replace("-", "_")
            if cls is Rule and name in ConfigFile.model_fields.keys() - cls.model_fields.keys():
                raise ValueError(f"{key!r} is no key of a rule; move it above the first [[rules]]")
            if name not in cls.model_fields:
                raise ValueError(unknown("key", key, cls.model_fields))
            if name in plain:
                raise ValueError(f"the key {name!r} is given twice")
            plain[name] = value
        return plain


class Rule(_Table):
    """Backends to try first for the calls that match every field given."""

    op: Annotated[str, _known("operator")] | None = None
    device: Annotated[str, BeforeValidator(_device)] | None = None
    dtype: Annotated[str, BeforeValidator(_dtype)] | None = None
    min_sm: Sm | None = None
    max_sm: Sm | None = None
    phase: Annotated[Phase, BeforeValidator(_phase)] | None = None
    min_tokens: int = Field(default=0, ge=0, strict=True)
    max_tokens: int | None = Field(default=None, ge=0, strict=True)
    prefer: Backends = Field(min_length=1)
    basis: str | None = None  # why it holds, for explanations

    @pydantic.model_validator(mode="after")
    def _can_match(self, info: ValidationInfo) -> Self:
        for unit, least, most in (("tokens", self.min_tokens, self.max_tokens), ("sm", self.min_sm, self.max_sm)):
            if least is not None and most is not None and most < least:
                raise ValueError(f"min_{unit} ({quoted(least)}) is above max_{unit} ({quoted(most)})")
        assert isinstance(info.context, Names)
        if self.phase and self.op and self.op not in info.context.with_phases:
            raise ValueError(f"{self.op} has no phases; {', '.join(info.context.with_phases)} have")
        return self

    @property
    def depends_on_size(self) -> bool:
        return bool(self.phase or self.min_tokens or self.max_tokens is not None)

    def covers(self, op: str, device: torch.device, dtype: torch.dtype) -> bool:
        return (
            self.op in (None, op)
            and self.device in (None, device.type, f"{device.type}:{device.index or 0}")
            and self.dtype in (None, dtype_name(dtype))
            and (self.min_sm is self.max_sm is None or (self.min_sm or 1) <= _sm(device) <= (self.max_sm or math.inf))
        )

    def fits(self, tokens: int, phase: Phase | None) -> bool:
        is_within = (not self.min_tokens or self.min_tokens <= tokens) and (
            self.max_tokens is None or tokens <= self.max_tokens
        )
        return self.phase in (None, phase) and is_within


def _sm(device: torch.device) -> int:
    """0 on anything but an NVIDIA GPU."""
    return machine.gpu_of(device).sm if device.type == "cuda" and not machine.missing_device(device) else 0


class Config(_Table):
    """The keys that one source sets."""

    prefer: Backends = ()
    disable: Backends = ()
    strict: bool = False
    verify: bool = False
    check_indices: bool = False
    graph_safe: bool = False
    rules: tuple[Rule, ...] = Field(default=(), fail_fast=True)
    profile: Annotated[str, BeforeValidator(_profile)] | None = None


class MadeOn(_Table):
    """Where a tuned profile was measured."""

    device: Annotated[str, BeforeValidator(_device)]
    hardware: str
    versions: dict[str, str] = {}


class ConfigFile(Config):
    version: int = Field(default=FORMAT_VERSION, ge=1, le=FORMAT_VERSION)
    made_on: MadeOn | None = None


_Model = TypeVar("_Model", bound=Config)


def parse(model: type[_Model], keys: Mapping[str, Any], source: str, names: Names) -> _Model:
    try:
        return model.model_validate(keys, context=names)
    except RecursionError:
        raise ConfigError(f"{source}: a value is nested too deeply") from None
    except pydantic.ValidationError as invalid:
        error = invalid.errors()[0]
        key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in error["loc"])
        if error["type"] == "value_error":
            cause = str(error["ctx"]["error"])
        else:
            cause = error["msg"].replace("valid tuple", "list")
            cause += "" if error["type"] == "missing" else f"; got {quoted(error['input'])}"
        raise ConfigError(": ".join(filter(None, [source, key.lstrip("."), cause]))) from None
