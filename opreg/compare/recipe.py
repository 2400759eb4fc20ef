"""A way to compute RoPE: the model's own, or one with a mistake that ports often make."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

import torch
from torch import Tensor

from opreg.core.dtypes import dtype_name
from opreg.layers.scaling import Unscaled, Yarn
from opreg.layers.table import RopeSpec

PAIRINGS = ("neox", "gptj", "deepseek")
NARROWED = ("angles", "positions", "frequencies", "positions, frequencies and angles")


@dataclass(frozen=True)
class Recipe:
    frequencies: Tensor
    multiplier: float
    pairing: str
    shift: int = 0
    narrow_dtype: torch.dtype = torch.float32
    narrowed: str = ""  # which values are rounded to it

    def angles(self, positions: Tensor) -> Tensor:
        def rounded(name: str, values: Tensor) -> Tensor:
            return values.to(self.narrow_dtype).float() if name in self.narrowed else values

        turns = rounded("positions", (positions + self.shift).float())[:, None] * rounded(
            "frequencies", self.frequencies
        )
        return rounded("angles", turns)

    def table(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        angles = self.angles(positions)
        return angles.cos() * self.multiplier, angles.sin() * self.multiplier

    def angle_error(self, positions: Tensor) -> Tensor:
        """How far two right float32 computations of each angle may differ: a power's error grows with its log."""
        ulps = 2 + self.frequencies.abs().clamp(min=1e-30).log().abs()
        return self.angles(positions).abs() * ulps * torch.finfo(torch.float32).eps

    def lanes(self) -> tuple[tuple[slice, slice], tuple[slice, slice]]:
        """Where the first and the second members of the pairs are read, and where they are written."""
        pairs = len(self.frequencies)
        halves, adjacent = (
            (slice(0, pairs), slice(pairs, 2 * pairs)),
            (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)),
        )
        return halves if self.pairing == "neox" else adjacent, adjacent if self.pairing == "gptj" else halves


def gross_mistakes(right: Recipe) -> Iterator[tuple[str, Recipe]]:
    """Dumps that fit one of these as well as the right recipe have checked nothing."""
    yield "nothing is rotated", replace(right, frequencies=torch.zeros_like(right.frequencies))
    yield "the rotation goes the wrong way", replace(right, frequencies=-right.frequencies)


def mistakes_of_design(right: Recipe, spec: RopeSpec) -> Iterator[tuple[str, Recipe]]:
    """The single mistakes that good dumps rule out, whatever their dtype."""
    if len(right.frequencies) > 1:  # one pair has only one pairing
        yield from ((words, replace(right, pairing=name)) for words, name in _other_pairings(right))
    yield from _wrong_scalings(right, spec)


def mistakes(right: Recipe, spec: RopeSpec, likely_shift: int) -> Iterator[tuple[str, Recipe]]:
    """The usual mistakes in words, each with its recipe; single ones first."""
    pairings = _other_pairings(right)
    yield from ((words, replace(right, pairing=name)) for words, name in pairings)
    for words, recipe in (others := list(_wrong_tables(right, spec, likely_shift))):
        yield words, recipe
    for (words, recipe), (more, name) in product(others, pairings):
        yield f"{words}; and {more}", replace(recipe, pairing=name)


def _other_pairings(right: Recipe) -> list[tuple[str, str]]:
    others = [name for name in PAIRINGS if name != right.pairing]
    return [(f"the lanes are paired as {name}, not as {right.pairing}", name) for name in others]


def _wrong_scalings(right: Recipe, spec: RopeSpec) -> Iterator[tuple[str, Recipe]]:
    plain = Unscaled(max_position_embeddings=1).frequencies(spec.base, spec.rotary_dim, 1)
    if right.multiplier != 1:
        yield f"the multiplier {right.multiplier:.4f} is left out", replace(right, multiplier=1)
        yield (
            f"the multiplier {right.multiplier:.4f} is applied twice",
            replace(right, multiplier=right.multiplier**2),
        )
    if isinstance(spec.scaling, Yarn) and (usual := spec.scaling.magnitude()) != right.multiplier:
        yield (
            f"YaRN's usual multiplier {usual:.4f} is applied, but this model's is {right.multiplier:.4f}",
            replace(right, multiplier=usual),
        )
        yield (
            f"YaRN's usual multiplier {usual:.4f} is applied twice, but this model's is {right.multiplier:.4f}",
            replace(right, multiplier=usual**2),
        )
    if not torch.equal(plain, right.frequencies):
        yield "the scaling is left out", replace(right, frequencies=plain, multiplier=1)
        yield "the frequencies are not scaled", replace(right, frequencies=plain)


def _wrong_tables(right: Recipe, spec: RopeSpec, likely_shift: int) -> Iterator[tuple[str, Recipe]]:
    yield from _wrong_scalings(right, spec)
    for shift in dict.fromkeys((1, -1, likely_shift)):
        yield f"the positions are shifted by {shift:+}", replace(right, shift=shift)
    yield "the rotation goes the wrong way", replace(right, frequencies=-right.frequencies)
    for dtype, narrowed in product((torch.float16, torch.bfloat16), NARROWED):
        words = f"angles in low precision: the {narrowed} are rounded to {dtype_name(dtype)}"
        yield words, replace(right, narrow_dtype=dtype, narrowed=narrowed)
