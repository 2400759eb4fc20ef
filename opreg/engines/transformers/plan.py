"""What every layer does for one mask: a single call of `attention`.

A mask that is only causality and a window becomes those options, which the fastest kernels take. Any other becomes a
`key_range`. If padding lies between keys, the keys are first moved together.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from opreg.engines.transformers.ranges import KeyRanges, keys_before
from opreg.engines.transformers.refusal import Refusal, checked, is_readable
from opreg.engines.transformers.sequences import Sequences
from opreg.engines.transformers.varlen import VarlenCall, varlen_calls


class Rule(NamedTuple):
    """Options of `attention` that say the whole mask, once the keys from `end` on are cut off."""

    causal: bool
    window: int | None = None
    end: int | None = None


@dataclass(frozen=True)
class Plan:
    """It has a `key_range`, and perhaps a rule that says the same; or only a rule over all keys, and
    perhaps the `cu_seqlens` within which it holds.

    The other tensors are None where they would change nothing.
    """

    rule: Rule | None = None
    key_range: Tensor | None = None  # [B, queries, 2], into the keys as `order` arranges them
    is_key: Tensor | None = None  # [B, keys]
    order: Tensor | None = None  # [B, keys]: those in `is_key`, then the others
    is_fully_masked: Tensor | None = None  # as in KeyRanges
    is_padding: Tensor | None = None  # as in KeyRanges
    cu_seqlens: Tensor | None = None  # as in Sequences
    _derived: dict[str, "Plan"] = field(default_factory=dict, init=False)  # for the later layers

    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def as_mask(self, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
        """Eager's additive mask [B, 1, queries, keys]."""
        batch, _, queries, keys = shape
        key_range = self._key_range(queries, keys, device)
        key = torch.arange(keys, device=key_range.device)
        if self.is_key is not None:
            key = (self.is_key.cumsum(dim=1) - 1).masked_fill(~self.is_key, -1)[:, None]
        sees = ((key >= key_range[..., :1]) & (key < key_range[..., 1:]))[:, None]
        if self.cu_seqlens is not None:
            token = torch.arange(batch * keys, device=self.cu_seqlens.device).view(batch, 1, 1, keys)
            sequence = torch.searchsorted(self.cu_seqlens, token, right=True).to(sees.device)
            sees = sees & (sequence == sequence.mT)
        return torch.full(shape, torch.finfo(dtype).min, dtype=dtype, device=device).masked_fill(sees.to(device), 0)

    def _key_range(self, queries: int, keys: int, device: torch.device) -> Tensor:
        """[B or 1, queries, 2], whether or not the plan has one. It leaves out `cu_seqlens`."""
        if self.key_range is not None:
            return self.key_range
        assert self.rule is not None
        end = torch.arange(keys - queries + 1, keys + 1, device=device).clamp(min=0 if self.rule.causal else keys)
        return torch.stack([(end - (self.rule.window or keys)).clamp(min=0), end], dim=-1)[None]

    @cached_property
    def fully_masked_queries(self) -> list[tuple[int, Tensor]]:
        """Each sequence that has fully masked queries, with their indices. This reads `is_fully_masked` on the host."""
        assert self.is_fully_masked is not None
        rows = enumerate(self.is_fully_masked.cpu())
        return [(sequence, row.nonzero()[:, 0].to(self.is_fully_masked.device)) for sequence, row in rows if row.any()]

    @cached_property
    def varlen_calls(self) -> list[VarlenCall]:
        """This reads `key_range` on the host."""
        assert self.key_range is not None
        return varlen_calls(self.key_range)

    def skipping_padding(self, read_last: int) -> "Plan":
        """The plan in which padding sees no key and gets 0, except in a sequence that has some among the last
        `read_last` queries: one of those may be fully masked, and then reads the values of all other padding.
        """
        if self.key_range is None or self.is_padding is None:
            return self
        use = str(read_last)  # a symbol has no hash
        if use not in self._derived:
            queries = self.is_padding.shape[1]
            is_read = torch.arange(queries, device=self.is_padding.device) >= queries - read_last
            read = (self.is_padding & is_read).cumsum(dim=1)[:, -1:]  # with `any`, Inductor's C++ does not compile
            is_kept = ~self.is_padding | (read > 0)
            is_fully_masked = None if self.is_fully_masked is None else self.is_fully_masked & is_kept
            if is_fully_masked is not None and is_readable(is_fully_masked) and not is_fully_masked.any():
                is_fully_masked = None
            key_range = self.key_range * is_kept[..., None]
            self._derived[use] = replace(self, rule=None, key_range=key_range, is_fully_masked=is_fully_masked)
        return self._derived[use]

    def separating(self, sequences: Sequences, keys: int) -> "Plan":
        """The plan in which a query sees only its own sequence. The first keys are the queries' own tokens."""
        restarts, cu_seqlens = sequences
        tokens = restarts.shape[1]
        if cu_seqlens is not None and self.rule is not None and self.rule.end in (None, keys) and keys == tokens:
            return Plan(self.rule._replace(end=None), cu_seqlens=cu_seqlens)
        key_range = self._key_range(tokens, keys, restarts.device)
        start, end = (x.to(key_range.device) for x in (sequences.first(), sequences.end(keys)))
        if self.is_key is not None:
            start, end = keys_before(self.is_key, start.clamp(max=keys)), keys_before(self.is_key, end.clamp(max=keys))
        return replace(self, rule=None, key_range=key_range.clamp(start[..., None], end[..., None]), cu_seqlens=None)


def plan_ranges(ranges: KeyRanges) -> Plan:
    """The simplest plan for these values, by one read on the host. In a trace, the plan that serves any values."""
    is_key, key_range = ranges.is_key, torch.stack([ranges.start, ranges.end], dim=-1)
    if not is_readable(key_range):
        key_range = checked(key_range, ranges.faults) if ranges.faults else key_range
        return Plan(None, key_range, is_key, _order(is_key), ranges.is_fully_masked, ranges.is_padding)

    # Where no padding lies between a sequence's keys, they can stay in place, and the ranges move instead.
    in_place, has_gaps = key_range, None
    if is_key is not None:
        in_place = key_range + is_key.to(torch.uint8).argmax(dim=1)[:, None, None]
        has_gaps = (is_key[:, 1:] > is_key[:, :-1]).sum(dim=1) + is_key[:, 0] > 1
    start, end = in_place.unbind(dim=-1)
    last_end, widest = end[0, -1], (end - start).amax()
    causal_end = last_end - torch.arange(end.shape[1] - 1, -1, -1, device=end.device)
    flags = {
        "gaps": has_gaps,
        "fully masked": ranges.is_fully_masked,
        "padding": ranges.is_padding,
        "not causal": (end != causal_end) | (start != (causal_end - widest).clamp(min=0)) | (start == end),
        "not full": (end != last_end) | (start != 0) | (start == end),
        **ranges.faults,
    }
    on_device = {name: flag.any() for name, flag in flags.items() if flag is not None}
    keys, window, *on_host = torch.stack([last_end, widest, *on_device.values()]).tolist()
    found = {name for name, is_set in zip(on_device, on_host, strict=True) if is_set}

    for cause, where in ranges.faults.items():
        if cause in found:
            sequence, query = where.nonzero()[0].tolist()
            raise Refusal(f"{cause} (query {query} of sequence {sequence})")
    is_fully_masked = ranges.is_fully_masked if "fully masked" in found else None
    is_padding = ranges.is_padding if "padding" in found else None
    if "gaps" in found:
        return Plan(None, key_range, is_key, _order(is_key), is_fully_masked, is_padding)
    rule = None
    if "not full" not in found:
        rule = Rule(causal=False, end=keys)
    elif "not causal" not in found:
        rule = Rule(causal=True, window=window if window < keys else None, end=keys)
    return Plan(rule, in_place, is_fully_masked=is_fully_masked, is_padding=is_padding)


def _order(is_key: Tensor | None) -> Tensor | None:
    return None if is_key is None else (~is_key).to(torch.uint8).argsort(dim=1, stable=True)
