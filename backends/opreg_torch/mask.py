"""Which keys a query sees."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad


@dataclass(frozen=True)
class Mask:
    """That of one sequence. The last query stands at the last key."""

    queries: int
    keys: int
    causal: bool
    window: int | None
    key_range: Tensor | None = None  # the sequence's own rows, as of `tree_mask`
    tree_mask: Tensor | None = None

    @property
    def may_have_gaps(self) -> bool:
        """Whether `seen_range` may hold keys that none of its queries sees."""
        return self.key_range is not None or self.tree_mask is not None

    def seen_range(self, first_query: int, stop_query: int) -> range:
        """These queries see no key outside it."""
        start, stop, lead = 0, self.keys, self.keys - self.queries
        if self.causal:
            least_depth = first_query if self.tree_mask is None else 0
            start, stop = max(0, lead + least_depth - self._reach + 1), lead + min(stop_query, self.queries)
        if self.key_range is not None and len(ranges := self.key_range[first_query:stop_query]):
            start, stop = max(start, int(ranges[:, 0].min())), min(stop, int(ranges[:, 1].max()))
        return range(start, stop) if start < stop else range(0)

    def distances(self, queries: range, keys: range, device: torch.device) -> Tensor:
        """[queries, keys]: how far each key lies behind the query's position. A tree's hidden tokens take up none."""
        behind = self._offsets(queries, keys, device)
        if self.tree_mask is None:
            return behind
        skips = ~self.tree_mask[queries.start : queries.stop, : self.queries]
        skips.diagonal(queries.start).fill_(False)
        before = pad(skips.cumsum(dim=1), (1, 0))  # how many tokens a query skips before each new one
        new_tokens = torch.arange(keys.start, keys.stop, device=device) - (self.keys - self.queries)
        return behind - before.diagonal(queries.start)[:, None] + before[:, new_tokens.clamp_(min=0)]

    def hidden(self, queries: range, keys: range, device: torch.device) -> Tensor | None:
        """[queries, keys], or None if these queries see all of these keys."""
        nearest = self.keys - self.queries + queries.start - keys.start  # the first query's distance from the first key
        is_inside = not self.causal or (nearest >= len(keys) - 1 and nearest + len(queries) <= self._reach)
        if is_inside and not self.may_have_gaps:
            return None
        behind = (self.distances if self.window else self._offsets)(queries, keys, device)
        rows = slice(queries.start, queries.stop)
        hidden = torch.zeros_like(behind, dtype=torch.bool) if is_inside else (behind < 0) | (behind >= self._reach)
        if self.key_range is not None:
            key = torch.arange(keys.start, keys.stop, device=device)
            hidden |= (key < self.key_range[rows, :1]) | (key >= self.key_range[rows, 1:])
        lead = self.keys - self.queries
        if self.tree_mask is not None and (first_new := max(keys.start, lead)) < keys.stop:
            hidden[:, first_new - keys.start :] |= ~self.tree_mask[rows, first_new - lead : keys.stop - lead]
        return hidden

    def _offsets(self, queries: range, keys: range, device: torch.device) -> Tensor:
        """[queries, keys]: how far each key lies behind the query's own."""
        own = torch.arange(queries.start, queries.stop, device=device) + (self.keys - self.queries)
        return own[:, None] - torch.arange(keys.start, keys.stop, device=device)

    @property
    def _reach(self) -> int:
        return min(self.window or self.keys, self.keys)
