"""Scaling rules. Each yields the frequencies and the multiplier of one table.

Field names are those of a model's config. The float32 steps round as transformers' do: one unit in
a frequency's last place is 0.008 radians at position 131072.
"""

import math
from typing import Annotated, Literal, Self

import torch
from pydantic import BaseModel, ConfigDict, Field, model_validator
from torch import Tensor

from opreg.layers.fields import Count, Positive, Real


class Unscaled(BaseModel):
    """Pair i turns by base ** (-2i / rotary_dim) radians a position. The base of all rules."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    max_position_embeddings: Count
    original_max_position_embeddings: Count | None = None
    factor: Positive | None = None

    @property
    def original_length(self) -> int:
        return self.original_max_position_embeddings or self.max_position_embeddings

    @property
    def reach(self) -> float:
        """How many positions the scaling was meant for."""
        return self.original_length * self.factor if self.factor else 0

    @property
    def multiplier(self) -> float:
        return 1.0

    @property
    def softmax_multiplier(self) -> float:
        """What latent attention multiplies its softmax scale by under this rule."""
        return 1.0

    @property
    def switch_length(self) -> int | None:
        """The model takes other frequencies for a longer sequence than this. None if it never does."""
        return None

    def frequencies(self, base: float, rotary_dim: int, max_position: int) -> Tensor:
        """Radians a position, float32 [rotary_dim / 2]."""
        return 1 / _periods(base, rotary_dim)


class Default(Unscaled):
    @model_validator(mode="after")
    def _has_no_factor(self) -> Self:
        if self.factor not in (None, 1):
            raise ValueError(f"factor is {self.factor}, but rope_type names no rule that would use it")
        return self


class Axial(Default):
    """A vision tower's: half of the pairs turn with a patch's row, and half, at the same rates, with its column."""

    def frequencies(self, base: float, rotary_dim: int, max_position: int) -> Tensor:
        if rotary_dim % 4:
            raise ValueError(f"rotary_dim is {rotary_dim}, but two axes need a multiple of 4")
        return (1 / _periods(base, rotary_dim // 2)).repeat(2)


class Linear(Unscaled):
    factor: Positive

    def frequencies(self, base: float, rotary_dim: int, max_position: int) -> Tensor:
        return 1 / _periods(base, rotary_dim) / self.factor


class Proportional(Unscaled):
    """Gemma 4: pairs span the whole head, and only the fastest share of them turn."""

    partial_rotary_factor: Annotated[Positive, Field(le=1)] = 1.0

    def frequencies(self, base: float, rotary_dim: int, max_position: int) -> Tensor:
        frequencies = 1 / _periods(base, rotary_dim) / (self.factor or 1)
        frequencies[int(self.partial_rotary_factor * rotary_dim // 2) :] = 0
        return frequencies


class DynamicNTK(Unscaled):
    """A larger base: the one for `factor` times the trained length, or the one that `alpha` states, as in Hunyuan."""

    alpha: Positive | None = None

    @model_validator(mode="after")
    def _has_a_stretch(self) -> Self:
        if not (self.factor or self.alpha):
            raise ValueError("factor is missing")
        return self

    @property
    def switch_length(self) -> int | None:
        return None if self.alpha else self.max_position_embeddings

    def growth(self, stretch: float) -> float:
        """For a sequence of `stretch` times the trained length."""
        factor = self.factor or 1
        return self.alpha or factor * max(stretch, 1) - (factor - 1)

    def at(self, length: int) -> Self:
        """With the base for a sequence of exactly `length` tokens."""
        return self.model_copy(update={"alpha": self.growth(length / self.max_position_embeddings)})

    def up_to(self, max_position: int) -> Unscaled:
        """The rule for a layer that was asked for `max_position` positions."""
        trained = self.max_position_embeddings
        if max_position <= trained and not self.alpha:
            return UnstretchedNTK(max_position_embeddings=trained)
        return self.at(max_position) if max_position > trained * (self.factor or 1) else self

    def frequencies(self, base: float, rotary_dim: int, max_position: int) -> Tensor:
        growth = self.growth(self.factor or 1)
        exponent = rotary_dim / (rotary_dim - 2) if rotary_dim > 2 else 0  # a lone pair ignores the base
        return 1 / _periods(base * growth**exponent, rotary_dim)


class UnstretchedNTK(Unscaled):
    """Dynamic NTK within the trained length, where it leaves the base alone."""

    @property
    def switch_length(self) -> int:
        return self.max_position_embeddings


class Llama3(Unscaled):
    """Slow pairs are slowed by `factor`, fast ones are kept, and those between are blended."""

    factor: Positive
    low_freq_factor: Positive
    high_freq_factor: Positive

    @model_validator(mode="after")
    def _band_is_in_order(self) -> Self:
        if self.high_freq_factor < self.low_freq_factor:
            raise ValueError(
                f"high_freq_factor ({self.high_freq_factor}) must be at least low_freq_factor ({self.low_freq_factor})"
            )
        return self

    def frequencies(self, base: float, rotary_dim: int, max_position: int) -> Tensor:
        plain = 1 / _periods(base, rotary_dim)
        turns = self.original_length / (2 * math.pi / plain)
        kept = ((turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)).clamp(0, 1)
        return (1 - kept) * plain / self.factor + kept * plain


class _Tempered(Unscaled):
    """A rule that also multiplies the table, and can infer its factor from the two lengths."""

    attention_factor: Positive | None = None

    @property
    def stretch(self) -> float:
        return self.factor or self.max_position_embeddings / self.original_length


class Yarn(_Tempered):
    """Pairs that turn under `beta_slow` times in the original length are slowed, over `beta_fast` kept."""

    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    mscale: Annotated[Real, Field(ge=0)] = 0.0
    mscale_all_dim: Annotated[Real, Field(ge=0)] = 0.0
    truncate: bool = True
    # vLLM reads these two and transformers does not, so only the value on which they agree is taken.
    attn_factor: Literal[1] = 1
    extrapolation_factor: Literal[1] = 1

    @model_validator(mode="after")
    def _ramp_is_defined(self) -> Self:
        if self.factor is None and self.original_max_position_embeddings is None:
            raise ValueError("YaRN needs factor or original_max_position_embeddings")
        if self.beta_fast < self.beta_slow:
            raise ValueError(f"beta_fast ({self.beta_fast}) must be at least beta_slow ({self.beta_slow})")
        return self

    def magnitude(self, weight: float = 1.0) -> float:
        return 0.1 * weight * math.log(max(self.stretch, 1)) + 1

    @property
    def softmax_multiplier(self) -> float:
        magnitude = self.magnitude(self.mscale_all_dim)
        return magnitude * magnitude

    @property
    def multiplier(self) -> float:
        if self.attention_factor:
            return self.attention_factor
        if self.mscale and self.mscale_all_dim:
            return self.magnitude(self.mscale) / self.magnitude(self.mscale_all_dim)
        return self.magnitude()

    def frequencies(self, base: float, rotary_dim: int, max_position: int) -> Tensor:
        first, last = (
            rotary_dim * math.log(self.original_length / (turns * 2 * math.pi)) / (2 * math.log(base))
            for turns in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, rotary_dim - 1)
        pairs = torch.arange(rotary_dim // 2, dtype=torch.float32)
        kept = 1 - ((pairs - first) / (last - first or 0.001)).clamp(0, 1)
        periods = _periods(base, rotary_dim)
        return 1 / (self.stretch * periods) * (1 - kept) + 1 / periods * kept


class DeepseekYarn(Yarn):
    """vLLM's name for DeepSeek's YaRN, in which `mscale` counts even without `mscale_all_dim`."""

    mscale: Annotated[Real, Field(ge=0)] = 1.0

    @property
    def multiplier(self) -> float:
        return self.attention_factor or self.magnitude(self.mscale) / self.magnitude(self.mscale_all_dim)


class LongRope(_Tempered):
    """A learned factor for each pair, from one list within the original length and another beyond it."""

    short_factor: tuple[Positive, ...]
    long_factor: tuple[Positive, ...]
    original_max_position_embeddings: Annotated[Count, Field(gt=1)]

    @property
    def switch_length(self) -> int:
        return self.original_length

    @property
    def multiplier(self) -> float:
        growth = math.log(max(self.stretch, 1)) / math.log(self.original_length)
        return self.attention_factor or math.sqrt(1 + growth)

    def frequencies(self, base: float, rotary_dim: int, max_position: int) -> Tensor:
        for key, factors in (("short_factor", self.short_factor), ("long_factor", self.long_factor)):
            if len(factors) != rotary_dim // 2:
                raise ValueError(f"{key} has {len(factors)} entries; rotary_dim {rotary_dim} needs {rotary_dim // 2}")
        factors = self.long_factor if max_position > self.original_length else self.short_factor
        return 1 / (torch.tensor(factors, dtype=torch.float32) * _periods(base, rotary_dim))


RULES: dict[str, type[Unscaled]] = {
    "default": Default,
    "axial": Axial,
    "linear": Linear,
    "dynamic": DynamicNTK,
    "yarn": Yarn,
    "deepseek_yarn": DeepseekYarn,
    "llama3": Llama3,
    "longrope": LongRope,
    "proportional": Proportional,
}


def _periods(base: float, rotary_dim: int) -> Tensor:
    """The positions in which each unscaled pair turns one radian."""
    return torch.pow(base, torch.arange(0, rotary_dim, 2, dtype=torch.float32) / rotary_dim)
