"""What `registry.get` returns: it checks, selects and builds once for each kind of call."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import torch

from opreg.config.policy import Policy
from opreg.core import validation
from opreg.core.call import Call, named_tensors
from opreg.core.errors import InvalidInputError
from opreg.core.spec import Arguments, OpSpec
from opreg.runtime import fastpath, sharding, verification
from opreg.runtime.implementation import Implementation
from opreg.runtime.selection import Explanation, Selector

if TYPE_CHECKING:
    from opreg.runtime.registry import Registry

Run = Callable[..., Any]


class Operator:
    """A callable with the operator's signature. `of` makes the subclass that has the `__call__`."""

    __call__: Run

    def __init__(self, registry: "Registry", spec: OpSpec, backend: str | None) -> None:
        self._registry, self._spec, self._backend = registry, spec, backend
        self._selector = Selector(registry._catalog, spec, backend)
        self._memory = fastpath.Memory()
        self._library_op = registry._library_ops[spec.name]

    @classmethod
    def of(cls, registry: "Registry", spec: OpSpec, backend: str | None) -> "Operator":
        members = {"__call__": fastpath.generate(spec, registry._scope.get), "__doc__": spec.reference.__doc__}
        operator: Operator = type(spec.name, (cls,), members)(registry, spec, backend)
        return operator

    def explain(self, *args: Any, **kwargs: Any) -> Explanation:
        """Say which backend would serve this call, and why each other would not. Runs and builds nothing."""
        call = self._spec.describe(self._spec.bind(*args, **kwargs))
        call = replace(call, capturing=_is_capturing(call.device))
        return self._selector.explain(self._registry._policy().on(call.device), call)

    def check(self, *args: Any, backend: str | None = None, **kwargs: Any) -> float:
        """Run this call on copies; return its largest error against the reference, or raise ParityError."""
        if backend is not None:
            return self._registry.get(self._spec.name, backend=backend).check(*args, **kwargs)
        arguments = self._spec.bind(*args, **kwargs)
        call = self._spec.describe(arguments)
        policy = self._registry._policy().on(call.device)
        if _checks_indices(policy, call):
            self._check_indices(arguments)
        _, implementation, _ = self._build(policy, call)
        return verification.bounded(implementation, arguments)

    def __repr__(self) -> str:
        return f"<opreg operator {self._spec.name}{f' on {self._backend}' if self._backend else ''}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _fetch, (self._spec.name, self._backend)

    def _through_torch(self, arguments: Arguments) -> Any:
        """The way for calls that torch must see: traced ones, sharded ones, and those that need a gradient."""
        if sharding.is_sharded(arguments):
            return sharding.call(self, self._spec, arguments)
        return self._library_op(self._backend, arguments)

    def _route(self, arguments: Arguments) -> fastpath.Route:
        if not all(validation.is_plain(tensor) for _, tensor in named_tensors(arguments)):
            return fastpath.Route(self._by_name(self._through_torch), None, False)
        call = self._spec.describe(arguments)
        policy = self._registry._policy().on(call.device)
        if self._depends_on_capture(policy, call):
            branch = cache(lambda capturing: self._guarded(policy, replace(call, capturing=capturing))[0])

            def run(*args: Any, **kwargs: Any) -> Any:
                return branch(_is_capturing(call.device))(*args, **kwargs)

            rechecks = False
        else:
            run, rechecks = self._guarded(policy, call)
        if any(tensor.requires_grad for _, tensor in named_tensors(arguments)):
            run, rechecks = self._recorded(run), False
        written = [list(arguments).index(name) for name in self._spec.written(call)]
        return fastpath.Route(run, itemgetter(*written) if written else None, rechecks)

    def _depends_on_capture(self, policy: Policy, call: Call) -> bool:
        if call.device.type != "cuda":
            return False
        eager, captured = (self._selector.explain(policy, replace(call, capturing=c)) for c in (False, True))
        return bool(eager.backend != captured.backend or policy["verify"] or policy["check_indices"])

    def _guarded(self, policy: Policy, call: Call) -> tuple[Run, bool]:
        """The chosen function behind the checks that the config asks for, and whether it rechecks."""
        why, implementation, bare = self._build(policy, call)
        self._registry._served.setdefault((why.op, why.device, why.dtype, why.backend), why)
        run = bare
        if policy["verify"] and not call.capturing and call.device.type != "meta":
            run = self._after(_until_passed(lambda arguments: verification.bounded(implementation, arguments)), run)
        if self._spec.check_indices and _checks_indices(policy, call):
            run = self._after(self._check_indices, run)
        return run, run is bare and implementation.rechecks

    def _build(self, policy: Policy, call: Call) -> tuple[Explanation, Implementation, Run]:
        while True:
            why = self._selector.explain(policy, call)
            implementation = self._selector.implementation(why)
            try:
                return why, implementation, implementation.bind(call)
            except Exception as error:  # from an import or a compiler; no kernel has run
                self._registry._catalog.mark_failed(implementation.backend, f"preparing {why.op} failed", error)

    def _by_name(self, function: Callable[[Arguments], Any]) -> Run:
        names = list(self._spec.signature.parameters)
        return lambda *args, **kwargs: function(dict(zip(names, args, strict=False), **kwargs))

    def _after(self, guard: Callable[[Arguments], object], run: Run) -> Run:
        def guarded(arguments: Arguments) -> Any:
            guard(arguments)
            return run(**arguments)

        return self._by_name(guarded)

    def _recorded(self, run: Run) -> Run:
        return self._by_name(
            lambda arguments: self._through_torch(arguments) if torch.is_grad_enabled() else run(**arguments)
        )

    def _check_indices(self, arguments: Arguments) -> None:
        try:  # not `validation.naming`, which costs a microsecond of every call on the CPU
            if self._spec.check_indices:
                self._spec.check_indices(**arguments)
        except InvalidInputError as error:
            raise InvalidInputError(f"{self._spec.name}: {error}") from None


def _is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _checks_indices(policy: Policy, call: Call) -> bool:
    """Reading indices synchronises, which a capture forbids."""
    asked = policy["check_indices"] and not call.capturing and call.device.type != "meta"
    return bool(asked or call.device.type == "cpu")


def _until_passed(guard: Callable[[Arguments], object]) -> Callable[[Arguments], None]:
    passed = False

    def once(arguments: Arguments) -> None:
        nonlocal passed
        if not passed:
            guard(arguments)
            passed = True

    return once


def _fetch(name: str, backend: str | None) -> Operator:
    from opreg.runtime.registry import registry

    return registry.get(name, backend=backend)
