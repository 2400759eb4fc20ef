"""Choosing an implementation for a call, and saying why the others declined."""

import logging
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, partial

import torch

from opreg.config.policy import BUILT_IN, Policy
from opreg.core import tracing
from opreg.core.call import Call
from opreg.core.dtypes import dtype_name
from opreg.core.errors import MissingTool, NoBackendError
from opreg.core.spec import OpSpec
from opreg.runtime.backends.catalog import Catalog
from opreg.runtime.backends.implementation import FIRST_BUILT_IN_RANK, Implementation


@dataclass(frozen=True)
class Explanation:
    """The backend that serves a call, or None, and why each of the others does not.

    Attributes:
        variant: Which of the backend's kernels serves, if they have names.
        rejected_variants: Why its earlier ones declined.
    """

    op: str
    device: str
    dtype: str
    backend: str | None
    rejected: dict[str, str]
    variant: str | None = None
    rejected_variants: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        verdict = f"served by {self.backend}" if self.backend else "no backend serves this"
        verdict += f", variant {self.variant}" if self.variant else ""
        reasons = {f"{self.backend}/{name}": reason for name, reason in self.rejected_variants.items()} | self.rejected
        lines = "".join(f"\n  {name}: {reason}" for name, reason in reasons.items())
        return f"{self.op} on {self.device} in {self.dtype}: {verdict}{lines}"


class Report(list[Explanation]):
    """A list of explanations that prints as one."""

    def __str__(self) -> str:
        return "\n".join(map(str, self)) or "no operator has been called"


@dataclass(frozen=True)
class Candidate:
    """One place in the order: an implementation, unless its backend has none, and why the config rules it out."""

    backend: str
    implementation: Implementation | None
    ban: str | None = None

    @property
    def name(self) -> str:
        return self.implementation.name if self.implementation else self.backend


@dataclass(frozen=True)
class Selector:
    """Selection for one operator. With `backend`, that one serves or none does, whatever the config says."""

    catalog: Catalog
    mark_failed: Callable[[Implementation, str, BaseException], str]
    spec: OpSpec
    backend: str | None = None
    variant: str | None = None

    def choose(self, policy: Policy, call: Call) -> Implementation | None:
        """Those after the one that serves are not asked."""
        return self._choose(policy, call)[0]

    def demand(self, policy: Policy, call: Call) -> Implementation:
        """For a call that is about to run."""
        implementation, reasons = self._choose(policy, call)
        if implementation is None:
            raise NoBackendError(str(self.explain(policy, tracing.plain(call))))
        for backend, reason in reasons if call.device.type == "cuda" else ():
            if isinstance(reason, MissingTool) and backend != implementation.backend:
                _warn_once(backend, reason)
        return implementation

    def explain(self, policy: Policy, call: Call) -> Explanation:
        call = _as_configured(policy, call)
        return self._explain(policy, self._preferred(policy, call), call.device, call.dtype, call)

    def explain_any(self, policy: Policy, device: torch.device, dtype: torch.dtype) -> Explanation:
        """The first backend that claims `device` and `dtype`; it may still decline some calls."""
        return self._explain(policy, policy.preferred(self.spec.name, device, dtype, 1), device, dtype, None)

    def order(self, policy: Policy, call: Call) -> list[Candidate]:
        return self._order(policy, self._preferred(policy, call), call.device)

    def declines_all(self, backend: str, device: torch.device, dtype: torch.dtype) -> str | None:
        """Why that backend serves no call on `device` in `dtype`, whatever the config says."""
        return replace(self, backend=backend).explain_any(Policy([]), device, dtype).rejected.get(backend)

    def _choose(self, policy: Policy, call: Call) -> tuple[Implementation | None, list[tuple[str, str]]]:
        call, reasons = _as_configured(policy, call), list[tuple[str, str]]()
        for candidate in self.order(policy, call):
            if not (reason := self._decline(candidate, call.device, call.dtype, call)):
                return candidate.implementation, reasons
            reasons.append((candidate.backend, reason))
        return None, reasons

    def _decline(self, candidate: Candidate, device: torch.device, dtype: torch.dtype, call: Call | None) -> str | None:
        backend, implementation = self.catalog.backend(candidate.backend), candidate.implementation
        if candidate.ban or implementation is None:
            return candidate.ban or backend.failure or f"does not implement {self.spec.name}"
        try:
            return (
                implementation.declines_all(device, dtype)
                or self.catalog.failure(implementation)
                or (backend.unavailable(device) if backend.unavailable else None)
                or (implementation.declines_call(call) if call else None)
            )
        except Exception as error:  # many backends are asked about a call, so none may break the others'
            return self.mark_failed(implementation, f"asking it about {self.spec.name}", error)

    def _preferred(self, policy: Policy, call: Call) -> dict[str, str]:
        spec = self.spec
        leaders = [name for name, backend in self.catalog.backends().items() if backend.rank < FIRST_BUILT_IN_RANK]
        at = partial(policy.preferred, spec.name, call.device, call.dtype, leaders=leaders)

        def preferred(call: Call) -> dict[str, str]:
            return at(spec.count_tokens(call), spec.phase(call) if spec.phase else None)

        if self.backend or not policy.depends_on_size(spec.name, call.device, call.dtype):
            return at(1)
        return tracing.ask(preferred, call, spec.symbolic, gist=tuple)

    def _order(self, policy: Policy, preferred: dict[str, str], device: torch.device) -> list[Candidate]:
        if self.backend:
            return self._named(device, self.backend, self.variant)
        names = [*preferred, *self.catalog.backends()]
        named = (each for name in names for each in self._named(device, *name.split("/")))
        order = [replace(each, ban=_ban(policy, preferred, each)) for each in dict.fromkeys(named)]
        if self.spec.is_backward:  # a config that allows a forward pass must not leave it without its backward pass
            return [replace(each, ban=None) for each in sorted(order, key=lambda each: each.ban is not None)]
        return order

    def _named(self, device: torch.device, backend: str, variant: str | None = None) -> list[Candidate]:
        """A variant that only other operators have names nothing. Those for other devices matter only if all are."""
        variants = [each for each in self.catalog.variants(self.spec, backend) if variant in (None, each.variant)]
        found = [Candidate(backend, each) for each in [each for each in variants if each.runs_on(device)] or variants]
        return found if found or variant else [Candidate(backend, None)]

    def _explain(
        self, policy: Policy, preferred: dict[str, str], device: torch.device, dtype: torch.dtype, call: Call | None
    ) -> Explanation:
        reasons: dict[str, dict[str, str]] = defaultdict(dict)  # by backend and variant
        takers: dict[str, Implementation] = {}  # the first of each backend
        for each in self._order(policy, preferred, device):
            if each.backend not in takers:
                by_variant = reasons[each.backend]
                if reason := self._decline(each, device, dtype, call):
                    by_variant[each.name.partition("/")[2] or "default"] = reason
                elif each.implementation:
                    takers[each.backend] = each.implementation
        why = Explanation(self.spec.name, str(device), dtype_name(dtype), None, {})
        if first := next(iter(takers.values()), None):
            why = replace(
                why, backend=first.backend, variant=first.variant, rejected_variants=reasons.pop(first.backend)
            )
            origin = preferred.get(first.name) or preferred.get(first.backend, BUILT_IN)
            reasons |= {name: {"": f"{first.backend} comes first, by {origin}"} for name in takers if name in reasons}
        return replace(why, rejected={name: _in_one(by_variant) for name, by_variant in reasons.items()})


def _as_configured(policy: Policy, call: Call) -> Call:
    return replace(call, capturing=True) if policy["graph_safe"] and call.device.type == "cuda" else call


def _ban(policy: Policy, preferred: dict[str, str], candidate: Candidate) -> str | None:
    names = {candidate.backend, candidate.name}
    if names.intersection(policy["disable"]):
        return f"disabled by {policy.origin('disable')}"
    if policy["strict"] and not names.intersection(preferred):
        return f"not preferred, and {policy.origin('strict')} sets strict"
    return None


def _in_one(reasons: dict[str, str]) -> str:
    if len(distinct := set(reasons.values())) == 1:
        return distinct.pop()
    sharing = {reason: [name for name in reasons if reasons[name] == reason] for reason in reasons.values()}
    return "; ".join(f"{', '.join(names)}: {reason}" for reason, names in sharing.items())


@cache
def _warn_once(backend: str, reason: str) -> None:
    logging.getLogger("opreg").warning("opreg: a slower backend serves in place of %r: %s", backend, reason)
