"""The config's keys, and the checks of their values."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

import pydantic
import torch
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo

from opreg.core.dtypes import dtype_name, parse_dtype
from opreg.core.errors import ConfigError, quoted, unknown
from opreg.core.machine import is_device

FORMAT_VERSION = 1
NO_PROFILE = "none"


@dataclass(frozen=True)
class Names:
    """What a config may refer to."""

    backend: Collection[str]
    operator: Collection[str]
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
    if not is_device(plain):
        raise ValueError(unknown("device", str(name), ["cpu", "cuda", "mps", "xla", "xpu"]))
    return plain


def _dtype(name: Any, info: ValidationInfo) -> str:
    assert isinstance(info.context, Names)
    return dtype_name(parse_dtype(name, info.context.dtypes))


def _split(names: object) -> object:
    return [name for name in names.split(",") if name.strip()] if isinstance(names, str) else names


def _profile(value: object) -> object:
    if isinstance(value, str) and value.strip().lower() in ("", NO_PROFILE):
        return NO_PROFILE
    return str(value.absolute()) if isinstance(value, Path) else value


Backends = Annotated[tuple[Annotated[str, _known("backend")], ...], Field(fail_fast=True), BeforeValidator(_split)]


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
    min_tokens: int = Field(default=0, ge=0, strict=True)
    max_tokens: int | None = Field(default=None, ge=0, strict=True)
    prefer: Backends = Field(min_length=1)

    @pydantic.model_validator(mode="after")
    def _bounds_in_order(self) -> Self:
        if self.max_tokens is not None and self.max_tokens < self.min_tokens:
            raise ValueError(f"min_tokens ({quoted(self.min_tokens)}) is above max_tokens ({quoted(self.max_tokens)})")
        return self

    def matches(self, op: str, device: torch.device, dtype: torch.dtype, tokens: int) -> bool:
        return (
            self.op in (None, op)
            and self.device in (None, device.type, f"{device.type}:{device.index or 0}")
            and self.dtype in (None, dtype_name(dtype))
            and self.min_tokens <= tokens
            and (self.max_tokens is None or tokens <= self.max_tokens)
        )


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
