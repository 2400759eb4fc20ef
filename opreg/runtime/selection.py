"""Choosing a backend for a call, and saying why the others lost."""

from dataclasses import dataclass, replace

import torch

from opreg.config.policy import Policy
from opreg.core.call import Call
from opreg.core.dtypes import dtype_name
from opreg.core.errors import NoBackendError
from opreg.core.spec import OpSpec
from opreg.runtime.catalog import Catalog
from opreg.runtime.implementation import Backend, Implementation


@dataclass(frozen=True)
class Explanation:
    """The backend that serves a call, or None, and why each of the others does not."""

    op: str
    device: str
    dtype: str
    backend: str | None
    rejected: dict[str, str]

    def __str__(self) -> str:
        verdict = f"served by {self.backend}" if self.backend else "no backend serves this"
        reasons = (f"\n  {name}: {reason}" for name, reason in self.rejected.items())
        return f"{self.op} on {self.device} in {self.dtype}: {verdict}{''.join(reasons)}"


class Report(list[Explanation]):
    """A list of explanations that prints as one."""

    def __str__(self) -> str:
        return "\n".join(map(str, self)) or "no operator has been called"


@dataclass(frozen=True)
class Selector:
    """Selection for one operator. With `named`, that backend serves or none does, whatever the config."""

    catalog: Catalog
    spec: OpSpec
    named: str | None = None

    def explain(self, policy: Policy, call: Call) -> Explanation:
        if policy["graph_safe"] and call.device.type == "cuda":
            call = replace(call, capturing=True)
        return self._walk(policy, call.device, call.dtype, call)

    def explain_any(self, policy: Policy, device: torch.device, dtype: torch.dtype) -> Explanation:
        """The first backend that claims `device` and `dtype`; it may still decline some calls."""
        return self._walk(policy, device, dtype, None)

    def implementation(self, why: Explanation) -> Implementation:
        if why.backend is None:
            raise NoBackendError(str(why))
        return self.catalog.implementations[self.spec.name, why.backend]

    def _walk(self, policy: Policy, device: torch.device, dtype: torch.dtype, call: Call | None) -> Explanation:
        tokens = self.spec.count_tokens(call) if call else 1
        preferred = policy.preferred(self.spec.name, device, dtype, tokens)
        chosen, rejected = None, {}
        for name in [self.named] if self.named else dict.fromkeys([*preferred, *self.catalog.order()]):
            if not self.named and name in policy["disable"]:
                rejected[name] = f"disabled by {policy.origin('disable')}"
            elif not self.named and policy["strict"] and name not in preferred:
                rejected[name] = f"not preferred, and {policy.origin('strict')} sets strict"
            elif reason := self.objection(name, device, dtype, call):
                rejected[name] = reason
            elif chosen:
                rejected[name] = f"{chosen} comes first, by {preferred.get(chosen, 'the built-in order')}"
            else:
                chosen = name
        return Explanation(self.spec.name, str(device), dtype_name(dtype), chosen, rejected)

    def objection(self, name: str, device: torch.device, dtype: torch.dtype, call: Call | None = None) -> str | None:
        """Why that backend cannot serve, whatever the config says."""
        backend = self.catalog.backends.get(name) or Backend(name)  # the reference has no entry
        implementation = self.catalog.implementations.get((self.spec.name, name))
        if implementation is None:
            return backend.failure or f"does not implement {self.spec.name}"
        try:
            gap = implementation.gap(device, dtype) or backend.gap(device)
            return gap or (implementation.objection(call) if call else None)
        except Exception as error:  # every backend is asked about every call, so none may break the others'
            self.catalog.mark_failed(name, f"asking it about {self.spec.name} failed", error)
            return backend.failure
