"""What defines a cos-sin table: its angles and its length."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Self

import torch
from pydantic import BaseModel, ConfigDict, Field, model_validator
from torch import Tensor
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.utils._python_dispatch import _disable_current_modes

from opreg.core.errors import ConfigError, quoted, unknown
from opreg.layers.fields import Count, Real, Whole, stated, validated
from opreg.layers.scaling import RULES, Axial, DynamicNTK, Proportional, Unscaled

MAX_ENTRIES = 2**32  # 16 GiB of float32: 33 million positions at rotary_dim 128
MAX_HEAD_SIZE = 2**16

OLD_RULE_NAMES = {"mrope": "default", "su": "longrope"}
# Keys that models keep among their RoPE parameters, but which play no part in the rotation.
BYSTANDERS = ("finetuned", "llama_4_scaling_beta")


class RopeSpec(BaseModel):
    """All that defines a layer's angles and channels, checked."""

    model_config = ConfigDict(frozen=True)

    head_size: Annotated[Count, Field(le=MAX_HEAD_SIZE)]
    rotary_dim: Count
    max_position: Count
    base: Annotated[Real, Field(gt=1)]
    is_neox_style: bool = True
    scaling: Unscaled
    mrope_section: tuple[Whole, Whole, Whole] | None = None
    mrope_interleaved: bool = False

    @classmethod
    def parse(cls, rope_scaling: Mapping[str, Any] | None, **arguments: Any) -> Self:
        """Join a layer's arguments with a config's `rope_scaling` or `rope_parameters`."""
        if not isinstance(rope_scaling, Mapping | None):
            raise ConfigError(f"rope_scaling is {quoted(rope_scaling)}, but a dict or None is needed")
        keys = {k: v for k, v in (rope_scaling or {}).items() if v is not None and k not in BYSTANDERS}
        rule = RULES[rule_name(keys)]
        for key in () if rule is Axial else ("mrope_section", "mrope_interleaved"):
            arguments[key] = keys.pop(key, None)
        base = keys.pop("rope_theta", None)
        share = None if rule is Proportional else keys.pop("partial_rotary_factor", None)
        plain = validated(cls, arguments | {"scaling": Unscaled(max_position_embeddings=1)})

        if base not in (None, plain.base):
            raise ConfigError(f"base is {plain.base}, but rope_scaling has rope_theta {quoted(base)}")
        if share is not None and not (
            isinstance(share, int | float) and 0 < share <= 1 and plain.head_size * share // 1 == plain.rotary_dim
        ):
            raise ConfigError(
                f"rotary_dim is {plain.rotary_dim} of {plain.head_size} channels, "
                f"but rope_scaling has partial_rotary_factor {quoted(share)}"
            )
        keys = {key: value for key, value in keys.items() if key not in ("type", "rope_type")}
        scaling = validated(rule, {"max_position_embeddings": plain.max_position} | keys)
        if isinstance(scaling, DynamicNTK):
            scaling = scaling.up_to(plain.max_position)
        height = plain.rotary_dim // 4
        sections = (0, height, plain.rotary_dim // 2 - height) if rule is Axial else plain.mrope_section
        return validated(cls, dict(plain) | {"scaling": scaling, "mrope_section": sections})

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        if self.rotary_dim % 2 or self.rotary_dim > self.head_size:
            raise ValueError(
                f"rotary_dim is {self.rotary_dim}, but it must be even and at most head_size ({self.head_size})"
            )
        if self.mrope_section and sum(self.mrope_section) != self.rotary_dim // 2:
            raise ValueError(
                f"mrope_section {list(self.mrope_section)} sums to {sum(self.mrope_section)}, "
                f"but rotary_dim {self.rotary_dim} needs {self.rotary_dim // 2}"
            )
        if self.mrope_interleaved and not self.mrope_section:
            raise ValueError("mrope_interleaved is set, but mrope_section is missing")
        try:
            finite = all(map(math.isfinite, self.rates()))
        except OverflowError:
            finite = False
        if not finite:
            raise ValueError(
                f"base {self.base} with {quoted(stated(dict(self.scaling)))} gives angles that are not finite"
            )
        return self

    def summary(self) -> str:
        mrope = f", sections={self.mrope_section}, interleaved={self.mrope_interleaved}" if self.mrope_section else ""
        return (
            f"head_size={self.head_size}, rotary_dim={self.rotary_dim}, max_position={self.max_position}, "
            f"base={self.base:.10g}, is_neox_style={self.is_neox_style}, scaling={type(self.scaling).__name__}{mrope}"
        )

    def rates(self) -> tuple[float, ...]:
        """The multiplier, then each pair's frequency. They are real numbers under a tracer too."""
        with _disable_current_modes(), temporarily_clear_interpreter_stack(), torch.device("cpu"):
            frequencies = self.scaling.frequencies(self.base, self.rotary_dim, self.max_position)
            return (self.scaling.multiplier, *frequencies.tolist())

    def frequencies(self) -> Tensor:
        return torch.tensor(self.rates()[1:], dtype=torch.float32, device="cpu")

    def rows(self, table_length: int | None = None) -> int:
        """The table's length, which is refused if too large."""
        if table_length is not None and (type(table_length) is not int or not 0 < table_length < 2**63):
            raise ConfigError(f"table_length is {quoted(table_length)}, but a positive 64-bit integer is needed")
        switch = self.scaling.switch_length
        is_short = switch is not None and self.max_position <= switch
        if switch and is_short and (table_length or 0) > switch:
            raise ConfigError(
                f"table_length is {table_length}, but the model takes other frequencies beyond {switch} positions. "
                "Pass the longest sequence as max_position, and the model's max_position_embeddings in rope_scaling"
            )
        rows = table_length or max(self.max_position, 0 if is_short else self.scaling.reach)
        if rows * self.rotary_dim > MAX_ENTRIES:
            cause = "table_length" if table_length else "max_position" if rows == self.max_position else "factor"
            raise ConfigError(
                f"{cause} asks for a table of {rows:,.15g} positions; the limit at rotary_dim "
                f"{self.rotary_dim} is {MAX_ENTRIES // self.rotary_dim:,}. Pass a smaller table_length"
            )
        return math.ceil(rows)

    def cos_sin(self, positions: Tensor) -> Tensor:
        """The table's rows for CPU `positions`, float32 [..., rotary_dim]."""
        angles = positions.float()[..., None] * self.frequencies()
        return torch.cat([angles.cos(), angles.sin()], dim=-1) * self.scaling.multiplier


def rule_name(parameters: Mapping[str, Any]) -> str:
    """The key of RULES that `parameters` ask for. As in transformers, `rope_type` outranks `type`."""
    key = "rope_type" if parameters.get("rope_type") else "type"
    given = parameters.get(key) or "default"
    name = given.strip().lower() if isinstance(given, str) else ""
    name = OLD_RULE_NAMES.get(name, name)
    if name not in RULES:
        raise ConfigError(unknown(key, given, RULES))
    return name
