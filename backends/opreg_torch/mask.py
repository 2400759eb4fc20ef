"""Which keys a query sees."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Mask:
    """That of one sequence. The last query stands at the last key."""

    queries: int
    keys: int
    causal: bool
    window: int | None

    def key_range(self, first_query: int, stop_query: int) -> range:
        """The keys that at least one of these queries sees."""
        if not self.causal:
            return range(self.keys)
        lead = self.keys - self.queries
        return range(max(0, lead + first_query - self._reach + 1), lead + min(stop_query, self.queries))

    def apply(self, scores: Tensor, first_query: int, first_key: int) -> Tensor:
        """Set to -inf, in place, the hidden ones of a tile's scores [..., queries, query heads, keys]."""
        queries, _, keys = scores.shape[-3:]
        nearest = self.keys - self.queries + first_query - first_key  # the first query's distance from the first key
        if not self.causal or (nearest >= keys - 1 and nearest + queries <= self._reach):
            return scores
        at = torch.arange(nearest, nearest + queries, device=scores.device)
        behind = at[:, None, None] - torch.arange(keys, device=scores.device)
        return scores.masked_fill_((behind < 0) | (behind >= self._reach), -torch.inf)

    @property
    def _reach(self) -> int:
        return min(self.window or self.keys, self.keys)
