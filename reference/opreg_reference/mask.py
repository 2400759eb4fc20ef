"""Which keys a query sees. A key is visible only if every mask that is set allows it."""

from dataclasses import dataclass

import torch
from torch import Tensor

SCORES_AT_ONCE = 2**24  # bounds the reference's memory, so that it can check a server's real calls


@dataclass(frozen=True)
class Mask:
    """That of one sequence, with its own rows of `key_range` and `tree_mask`."""

    queries: int
    keys: int
    device: torch.device
    causal: bool = False
    window: int | None = None
    key_range: Tensor | None = None
    tree_mask: Tensor | None = None

    def chunks(self) -> list[slice]:
        step = max(1, SCORES_AT_ONCE // max(1, self.keys, self.queries))
        return [slice(start, start + step) for start in range(0, self.queries, step)]

    def distances(self, rows: slice) -> Tensor:
        """[rows, keys]: how far each key lies behind the query's position. The last query stands at the last key.

        In a tree, positions count along the query's own chain: the tokens that its row hides take up none.
        """
        lead = self.keys - self.queries
        token, key = torch.arange(self.queries, device=self.device), torch.arange(self.keys, device=self.device)
        own = token[rows, None]
        if self.tree_mask is None:
            return lead + own - key
        is_skipped = ~self.tree_mask[rows, : self.queries] & (token != own)
        depths = token - (is_skipped.cumsum(dim=1) - is_skipped.long())
        positions = torch.where(key < lead, key, lead + depths[:, (key - lead).clamp(min=0)])
        return lead + depths.gather(1, own) - positions

    def visible(self, rows: slice) -> Tensor:
        """[rows, keys]"""
        behind, key = self.distances(rows), torch.arange(self.keys, device=self.device)
        visible = behind >= 0 if self.causal else torch.ones_like(behind, dtype=torch.bool)
        if self.window is not None and self.window < self.keys:
            visible = visible & (behind < self.window)
        if self.key_range is not None:
            visible = visible & (key >= self.key_range[rows, :1]) & (key < self.key_range[rows, 1:])
        if self.tree_mask is not None:
            new_token = key - (self.keys - self.queries)
            visible = visible & ((new_token < 0) | self.tree_mask[rows][:, new_token.clamp(min=0)])
        return visible

    def seen_keys(self) -> Tensor:
        """[keys]: whether any query sees it. The others may hold anything."""
        seen = torch.zeros(self.keys, dtype=torch.bool, device=self.device)
        for rows in self.chunks():
            seen = seen | self.visible(rows).any(dim=0)
        return seen


def part(rows: Tensor | None, index: slice) -> Tensor | None:
    return None if rows is None else rows[index]
