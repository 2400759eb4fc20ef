"""Whether a port's RoPE is right and, if not, where and why."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from opreg.compare.recipe import Recipe, gross_mistakes, mistakes, mistakes_of_design
from opreg.core.errors import InvalidInputError
from opreg.layers.table import RopeSpec

FARTHEST_SHIFT = 2**16  # that is searched for
SAMPLE = 64  # positions, which rule out most mistakes without a pass over the whole dump

Deviation = tuple[Tensor, Tensor]  # the error and the allowed error, each [batch, heads, positions, lanes]


@dataclass(frozen=True)
class Worst:
    """The element that exceeds its allowance most or, if none does, comes nearest to it."""

    error: float
    allowed: float
    batch: int
    head: int
    position: int
    lane: int


@dataclass(frozen=True)
class Finding:
    subject: str
    worst: Worst
    first_failing_position: int | None
    likely_cause: str | None
    errors: Tensor = field(repr=False)  # the largest at each [position, lane]

    @property
    def matches(self) -> bool:
        return self.first_failing_position is None


@dataclass(frozen=True)
class Port:
    """`before` and `after` are [batch, heads, positions, lanes]; the tables are [positions, pairs]."""

    spec: RopeSpec
    pairing: str
    positions: Tensor
    before: Tensor
    after: Tensor
    cos: Tensor | None = None
    sin: Tensor | None = None

    def examine(self) -> list[Finding]:
        """The result against the model and, if they are given, the tables and the rotation on their own."""
        right = self._right()
        findings = [self._judge("result", right, self._of_result)]
        if self.cos is not None and self.sin is not None:
            given = self.cos.float(), self.sin.float()
            findings.append(self._judge("cos and sin tables", right, self._of_tables))
            findings.append(
                self._judge("rotation by the given tables", right, lambda recipe: self._of_rotation(recipe, *given))
            )
        return findings

    def blind_spots(self) -> list[str]:
        """What a match of these dumps leaves open. Raises InvalidInputError if it shows nothing at all."""
        right = self._right()
        for words, recipe in gross_mistakes(right):
            if self._fits(recipe):
                raise InvalidInputError(
                    f"the dumps cannot tell a right port from one in which {words}, since {self._why_blind()}; "
                    "dump ordinary values at several positions"
                )
        fitting = (words for words, recipe in mistakes_of_design(right, self.spec) if self._fits(recipe))
        spots = [f"the dumps would also match a port in which {words}" for words in fitting]
        if not (is_usable := self._usable_pairs().any(dim=(0, 1, 2))).all():
            spots.append(f"{int((~is_usable).sum())} of {len(is_usable)} frequencies meet no input, and are unchecked")
        if count := int((~self.before.isfinite()).sum()):
            spots.append(
                f"{count} of the input's {self.before.numel()} elements are NaN or infinite, and check nothing"
            )
        return spots

    def _right(self) -> Recipe:
        return Recipe(self.spec.frequencies(), self.spec.scaling.multiplier, self.pairing)

    def _fits(self, recipe: Recipe) -> bool:
        before, after = (heads[:1, :1, -SAMPLE:] for heads in (self.before, self.after))
        sample = replace(self, positions=self.positions[-SAMPLE:], before=before, after=after)
        return all(torch.le(*port._of_result(recipe)).all() for port in (sample, self))

    def _usable_pairs(self) -> Tensor:
        """Bool [batch, heads, positions, pairs]: where a wrong angle can show."""
        (first, second), _ = self._right().lanes()
        size = torch.hypot(self.before[..., first].float(), self.before[..., second].float())
        return size.isfinite() & (size > torch.finfo(self.after.dtype).tiny) & (self.positions[:, None] > 0)

    def _why_blind(self) -> str:
        if not self.positions.any():
            return "they hold only position 0, which is not rotated"
        if not self._usable_pairs().any():
            return "all that they rotate is 0, nearly 0, NaN or infinite"
        return "the rotation that they show is within the tolerance"

    def _judge(self, subject: str, right: Recipe, deviation: Callable[[Recipe], Deviation]) -> Finding:
        error, allowed = deviation(right)
        failing = self.positions[(error > allowed).any(dim=(0, 1, 3))]
        at = torch.unravel_index((error - allowed if len(failing) else error / allowed).argmax(), error.shape)
        batch, head, token, lane = map(int, at)
        worst = Worst(error[at].item(), allowed[at].item(), batch, head, int(self.positions[token]), lane)
        suspects = mistakes(right, self.spec, self._likely_shift(right)) if len(failing) else ()
        cause = next((words for words, recipe in suspects if torch.le(*deviation(recipe)).all()), None)
        return Finding(subject, worst, int(failing[0]) if len(failing) else None, cause, error.amax(dim=(0, 1)))

    def _of_result(self, recipe: Recipe) -> Deviation:
        return self._of_rotation(recipe, *recipe.table(self.positions), recipe.angle_error(self.positions))

    def _of_rotation(self, recipe: Recipe, cos: Tensor, sin: Tensor, angle_error: Tensor | float = 0) -> Deviation:
        """A port may round its table, each product and their sum to the dtype."""
        (first, second), written = recipe.lanes()
        x, y = self.before[..., first].float(), self.before[..., second].float()
        expected = self.before.to(torch.float32, copy=True)
        expected[..., written[0]], expected[..., written[1]] = x * cos - y * sin, y * cos + x * sin
        slack = _rounding(self.after.dtype, *([] if self.cos is None else [self.cos.dtype]))
        allowed = expected.abs() * slack
        for lanes in written:
            allowed[..., lanes] = torch.hypot(x, y) * torch.hypot(cos, sin) * (slack + angle_error)
        return _difference(self.after, expected), allowed.nan_to_num(0, 0) + torch.finfo(self.after.dtype).tiny

    def _of_tables(self, recipe: Recipe) -> Deviation:
        assert self.cos is not None and self.sin is not None
        error = _difference(torch.cat([self.cos, self.sin], dim=1), torch.cat(recipe.table(self.positions), dim=1))
        allowed = recipe.multiplier * (_rounding(self.cos.dtype) + recipe.angle_error(self.positions)).repeat(1, 2)
        return error[None, None], allowed[None, None]

    def _likely_shift(self, right: Recipe) -> int:
        """The shift under which the first token is turned most as it was."""
        read, written = right.lanes()
        before, after = (
            torch.complex(*(heads[0, :, 0, lanes].float().nan_to_num() for lanes in members))
            for heads, members in ((self.before, read), (self.after, written))
        )
        turn, first = (after * before.conj()).sum(dim=0), int(self.positions[0])
        shifts = torch.cat([torch.arange(-min(first, FARTHEST_SHIFT), FARTHEST_SHIFT), torch.tensor([-first])])
        cos, sin = replace(right, multiplier=1).table(first + shifts)
        return int(shifts[(cos @ turn.real + sin @ turn.imag).argmax()])


def _rounding(*dtypes: torch.dtype) -> float:
    return max(2e-6, *(2 * torch.finfo(dtype).eps for dtype in dtypes))


def _difference(actual: Tensor, expected: Tensor) -> Tensor:
    """Infinite where only one is not finite."""
    is_same = ~actual.isfinite() & ~expected.to(actual.dtype).isfinite()
    return (actual.float() - expected).abs().nan_to_num(torch.inf, torch.inf).masked_fill(is_same, 0)
