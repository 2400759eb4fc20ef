"""Choosing an implementation for a call, and saying why the others declined."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import torch

from opreg.config.policy import Policy
from opreg.core import tracing
from opreg.core.call import Call
from opreg.core.dtypes import dtype_name
from opreg.core.errors import NoBackendError
from opreg.core.spec import OpSpec
from opreg.runtime.backends.catalog import Catalog
from opreg.runtime.backends.implementation import Implementation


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
class Verdict:
    """One backend's answer: the variant that takes the call, or None; and why those before it, or all, declined."""

    implementation: Implementation | None
    reasons: dict[str | None, str]

    @property
    def decline(self) -> str | None:
        if self.implementation:
            return None
        if len(distinct := set(self.reasons.values())) == 1:
            return distinct.pop()
        return "; ".join(f"{variant or 'default'}: {reason}" for variant, reason in self.reasons.items())


@dataclass(frozen=True)
class Selector:
    """Selection for one operator. With `backend`, that one serves or none does, whatever the config says."""

    catalog: Catalog
    mark_failed: Callable[[Implementation, str, BaseException], str]
    spec: OpSpec
    backend: str | None = None
    variant: str | None = None

    def choose(self, policy: Policy, call: Call) -> Implementation | None:
        """The backends after the one that serves are not asked."""
        call = _as_configured(policy, call)
        verdicts = self._verdicts(policy, self._preferred(policy, call), call.device, call.dtype, call)
        return next((verdict.implementation for _, verdict in verdicts if verdict.implementation), None)

    def demand(self, policy: Policy, call: Call) -> Implementation:
        if implementation := self.choose(policy, call):
            return implementation
        raise NoBackendError(str(self.explain(policy, tracing.plain(call))))

    def explain(self, policy: Policy, call: Call) -> Explanation:
        call = _as_configured(policy, call)
        return self._explain(policy, self._preferred(policy, call), call.device, call.dtype, call)

    def explain_any(self, policy: Policy, device: torch.device, dtype: torch.dtype) -> Explanation:
        """The first backend that claims `device` and `dtype`; it may still decline some calls."""
        return self._explain(policy, policy.preferred(self.spec.name, device, dtype, 1), device, dtype, None)

    def verdict(self, backend: str, device: torch.device, dtype: torch.dtype, call: Call | None = None) -> Verdict:
        """What that backend says, whatever the config does."""
        reasons: dict[str | None, str] = {}
        for implementation in self.catalog.variants(self.spec, backend):
            if self.variant in (None, implementation.variant):
                if not (reason := self._decline(implementation, device, dtype, call)):
                    return Verdict(implementation, reasons)
                reasons[implementation.variant] = reason
        absent = self.catalog.backend(backend).failure or f"does not implement {self.spec.name}"
        return Verdict(None, reasons or {None: absent})

    def _decline(
        self, implementation: Implementation, device: torch.device, dtype: torch.dtype, call: Call | None
    ) -> str | None:
        unavailable = self.catalog.backend(implementation.backend).unavailable
        try:
            return (
                implementation.declines_all(device, dtype)
                or self.catalog.failure(implementation)
                or (unavailable(device) if unavailable else None)
                or (implementation.declines_call(call) if call else None)
            )
        except Exception as error:  # many backends are asked about a call, so none may break the others'
            return self.mark_failed(implementation, f"asking it about {self.spec.name}", error)

    def _preferred(self, policy: Policy, call: Call) -> dict[str, str]:
        def preferred(call: Call) -> dict[str, str]:
            return policy.preferred(self.spec.name, call.device, call.dtype, self.spec.count_tokens(call))

        if self.backend or not any(source.config.rules for source in policy.sources):
            return policy.preferred(self.spec.name, call.device, call.dtype, 1)
        return tracing.ask(preferred, call, self.spec.symbolic, gist=tuple)

    def _verdicts(
        self, policy: Policy, preferred: dict[str, str], device: torch.device, dtype: torch.dtype, call: Call | None
    ) -> Iterator[tuple[str, Verdict]]:
        if self.backend:
            yield self.backend, self.verdict(self.backend, device, dtype, call)
            return
        bans = {name: _ban(policy, preferred, name) for name in [*preferred, *self.catalog.backends()]}
        if self.spec.is_backward:  # a config that allows a forward pass must not leave it without its backward pass
            bans = dict.fromkeys(sorted(bans, key=lambda name: bans[name] is not None))
        for name, ban in bans.items():
            yield name, Verdict(None, {None: ban}) if ban else self.verdict(name, device, dtype, call)

    def _explain(
        self, policy: Policy, preferred: dict[str, str], device: torch.device, dtype: torch.dtype, call: Call | None
    ) -> Explanation:
        why = Explanation(self.spec.name, str(device), dtype_name(dtype), None, {})
        for name, verdict in self._verdicts(policy, preferred, device, dtype, call):
            if reason := verdict.decline:
                why.rejected[name] = reason
            elif why.backend:
                why.rejected[name] = f"{why.backend} comes first, by {preferred.get(why.backend, 'the built-in order')}"
            elif verdict.implementation:
                earlier = {variant or "default": reason for variant, reason in verdict.reasons.items()}
                why = replace(why, backend=name, variant=verdict.implementation.variant, rejected_variants=earlier)
        return why


def _as_configured(policy: Policy, call: Call) -> Call:
    return replace(call, capturing=True) if policy["graph_safe"] and call.device.type == "cuda" else call


def _ban(policy: Policy, preferred: dict[str, str], backend: str) -> str | None:
    if backend in policy["disable"]:
        return f"disabled by {policy.origin('disable')}"
    if policy["strict"] and backend not in preferred:
        return f"not preferred, and {policy.origin('strict')} sets strict"
    return None
