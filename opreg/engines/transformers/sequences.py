"""Where the sequences that are packed into a batch's rows begin, by `cu_seq_lens_q` and by `position_ids`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from opreg.core.errors import InvalidInputError
from opreg.engines.transformers.refusal import is_readable

BOUNDS = "cu_seq_lens_q"
BAD_BOUNDS = f"{BOUNDS} must rise from 0 within the pass: it counts all tokens of the batch, row after row"
FILLED_CACHE = (
    f"sequences packed by {BOUNDS} or position_ids need the keys to be the queries' own tokens, and these are not, as "
    "with a filled cache; give each sequence a row of its own"
)

Faults = dict[str, Tensor]  # by an error's message, where it applies


class Sequences(NamedTuple):
    restarts: Tensor  # [B, T]: true where a sequence begins behind another
    cu_seqlens: Tensor | None  # over all tokens, with a bound at each row's end. None in a graph that cannot count them

    def first(self) -> Tensor:
        """[B, T]: where each token's sequence begins in its row."""
        return (_columns(self.restarts) * self.restarts).cummax(dim=1).values

    def end(self, keys: int) -> Tensor:
        """[B, T]: where it ends. The last of a row ends with the keys."""
        ends_here = self.restarts.roll(-1, dims=1)  # no sequence restarts at a row's first token
        return torch.where(ends_here, _columns(ends_here) + 1, keys).flip(1).cummin(dim=1).values.flip(1)

    def positions(self) -> Tensor:
        """[B, T]: each token's index in its own sequence."""
        return _columns(self.restarts) - self.first()


def find_sequences(
    tokens: Tensor, bounds: Any, positions: Any, mask: Any, cached: int | Tensor, *, at_gaps: bool = False
) -> tuple[Sequences | None, Faults]:
    """None if no row holds more than one, which a graph cannot always tell. `tokens` is [B, T, ...].

    With `at_gaps`, any step in the positions other than 1 begins a sequence, as it does for transformers.
    """
    rows, length = tokens.shape[:2]
    is_real = real_tokens(tokens, mask, cached)
    restarts = by_positions = None if has_own_mask(mask) else _restarts_of_positions(positions, is_real, at_gaps)
    faults, cu_seqlens = {}, None
    bounds = None if bounds is None else checked_bounds(bounds).to(tokens.device)
    if bounds is not None and (length > 1 or bounds.shape[0] != rows + 1):
        restarts = _restarts_of_bounds(bounds, rows, length)
        faults[BAD_BOUNDS] = (bounds[0] != 0) | (bounds[-1] > rows * length) | (bounds.diff() < 0).any()
        if bounds.shape[0] == rows + 1:
            restarts = restarts & ~_are_row_lengths(bounds, is_real, mask, cached)
        elif mask is None and not is_readable(restarts):
            cu_seqlens = _with_row_ends(bounds, rows, length)
        if by_positions is not None and cu_seqlens is not None:
            is_inside = (torch.arange(rows * length, device=bounds.device) < bounds[-1]).view(rows, length)
            faults[f"position_ids restart where {BOUNDS} has no bound; add it"] = by_positions & ~restarts & is_inside
        elif by_positions is not None:
            restarts = restarts | by_positions
    if restarts is None:
        return None, faults
    if is_readable(restarts):
        cu_seqlens = pad((restarts | (_columns(restarts) == 0)).flatten(), (0, 1), value=True).nonzero()[:, 0].int()
        if len(cu_seqlens) == rows + 1:
            return None, faults
    if isinstance(cached, Tensor) or cached:
        faults[FILLED_CACHE] = restarts & (cached > 0)
    return Sequences(restarts, cu_seqlens) if isinstance(cached, Tensor) or not cached else None, faults


def may_restart(positions: Any) -> bool:
    """A quick test, which most unpacked prompts fail."""
    if not isinstance(positions, Tensor) or not positions.dim():
        return False
    return not is_readable(positions) or bool((positions.diff() != 1).any())


def has_own_mask(mask: Any) -> bool:
    """Whether the caller has made the masks, so that transformers makes none."""
    return mask is not None and not (isinstance(mask, Tensor) and mask.dim() == 2)


def real_tokens(tokens: Tensor, mask: Any, cached: int | Tensor) -> Tensor:
    """[B, T]: false for the padding that a 2-D mask marks."""
    if mask is None or has_own_mask(mask) or mask.shape[0] != tokens.shape[0]:
        return torch.ones(tokens.shape[:2], dtype=torch.bool, device=tokens.device)
    return pad(mask.to(tokens.device) != 0, (0, 1))[:, (_columns(tokens) + cached).clamp(max=mask.shape[1])]


def checked_bounds(given: Any) -> Tensor:
    bounds = torch.as_tensor(given)
    if bounds.dim() != 1 or bounds.shape[0] < 2 or bounds.is_floating_point():
        raise InvalidInputError(
            f"{BOUNDS} is {bounds.dtype} {list(bounds.shape)}, but must be integers [sequences + 1]"
        )
    return bounds


def _columns(x: Tensor) -> Tensor:
    return torch.arange(x.shape[1], device=x.device)


def _restarts_of_positions(positions: Any, is_real: Tensor, at_gaps: bool) -> Tensor | None:
    """A sequence begins where they return to the row's lowest. Padding may have any position."""
    rows, length = is_real.shape
    if not isinstance(positions, Tensor) or length < 2 or not 0 < positions.dim() < 4:
        return None
    has_axes = positions.dim() == 3  # as for M-RoPE
    positions = positions.amax(dim=0) if has_axes else torch.atleast_2d(positions)
    if positions.shape[1] != length or (positions.shape[0] != 1 and positions.shape[0] != rows):
        return None
    index: Tensor = positions.to(is_real.device)
    if at_gaps and not has_axes:
        return is_real & (index - index.roll(1, dims=1) != 1) & (_columns(index) > 0)
    lowest = torch.where(is_real, index, index.amax()).amin(dim=1, keepdim=True)
    return is_real & (index == lowest) & (is_real.cumsum(dim=1) > 1)


def _restarts_of_bounds(bounds: Tensor, rows: int, length: int) -> Tensor:
    """What follows the last bound is one more sequence."""
    marks = torch.zeros(rows * length + 1, dtype=torch.bool, device=bounds.device)
    marks = marks.index_fill(0, bounds.long().clamp(0, rows * length), True)[:-1].view(rows, length)
    return marks & (_columns(marks) > 0)


def _are_row_lengths(bounds: Tensor, is_real: Tensor, mask: Any, cached: int | Tensor) -> Tensor:
    """Whether one sequence for each row only counts the rows' tokens without their padding."""
    fit = (bounds.diff() <= is_real.shape[1]).all()
    return fit if has_own_mask(mask) else (bounds.diff() == is_real.sum(dim=1)).all() | (fit & (cached > 0))


def _with_row_ends(bounds: Tensor, rows: int, length: int) -> Tensor:
    ends = torch.arange(1, rows + 1, device=bounds.device) * length
    return torch.cat([bounds, ends]).sort().values.int()
