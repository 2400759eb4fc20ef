"""The slow path of a call: check it, choose an implementation, build it, and note what all that depended on."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property, partial
from operator import itemgetter
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from opreg.config.policy import Policy
from opreg.core import tracing
from opreg.core.call import Call, TensorInfo, named_tensors
from opreg.core.errors import InvalidInputError
from opreg.core.spec import Arguments, check_call, check_types, metadata_of
from opreg.core.tracing import Question, Trace, TracedCall
from opreg.runtime import fastpath, metadata, transforms, verification
from opreg.runtime.fastpath import Layout, Precedent, Route, Routes, Run
from opreg.runtime.implementation import Implementation
from opreg.runtime.selection import Selector
from opreg.runtime.state import state


class Router:
    """Makes the routes of one operator.

    through_torch: runs the calls that torch must see
    capturing: whether its calls are captured in a CUDA graph; None if they may be either
    """

    def __init__(
        self, selector: Selector, through_torch: Callable[[Arguments], Any], capturing: bool | None = None
    ) -> None:
        self.selector, self.spec, self.through_torch = selector, selector.spec, through_torch
        self.memory = state.new_memory()
        self._capturing, self._layout = capturing, Layout.of(self.spec)
        self.call = fastpath.generate(self.spec, self, state.scope.get)

    def route(self, arguments: Arguments, routes: Routes, sizes: bytes) -> Route:
        if len(self.memory.kinds) > fastpath.MOST_KINDS:
            self.memory.forget()
        if transforms.must_see(tensor for _, tensor in named_tensors(arguments)):
            route = Route(self._by_name(self.through_torch))
            routes.add(Precedent(lambda sizes: True, route))
            return routes.keep(sizes, route)

        trace, call = self._traced(arguments)
        check_call(self.spec, call)
        policy = state.policy().on(call.device)
        if self._depends_on_capture(policy, call):
            route, rebuild = Route(self._branch_on_capture), None
        else:
            route, rebuild = self._served(policy, call)
        if not policy["verify"]:  # which checks each shape once
            confirm = partial(self._confirm, trace.questions, route, rebuild) if trace.questions or rebuild else None
            routes.add(Precedent(trace.close(), route, confirm))
        return routes.keep(sizes, route)

    def build(self, policy: Policy, call: Call) -> tuple[Implementation, Run]:
        while True:
            implementation = self.selector.demand(policy, call)
            try:
                return implementation, implementation.bind(call)
            except Exception as error:  # from an import or a compiler; no kernel has run
                state.editor.mark_failed(implementation, f"preparing {self.spec.name}", error)

    def check_values(self, arguments: Arguments) -> None:
        try:  # not `validation.naming`, which costs a microsecond of every call on the CPU
            if self.spec.check_indices:
                self.spec.check_indices(**arguments)
        except InvalidInputError as error:
            raise InvalidInputError(f"{self.spec.name}: {error}") from None

    def _traced(self, arguments: Arguments) -> tuple[Trace, TracedCall]:
        """The call with a `Size` for each number that `metadata.read` gives."""
        check_types(self.spec, arguments)
        plain = metadata_of(self.spec, arguments)
        trace, given = Trace(numbers := list[int]()), self._layout.values(arguments)

        def sizes(values: Iterable[int]) -> tuple[Any, ...]:
            start = len(numbers)
            numbers.extend(values)
            return tuple(map(trace.size, range(start, len(numbers))))

        traced = dict(plain.arguments)
        for path, value in zip(self._layout.names, given, strict=True):
            if isinstance(value, Tensor):
                symbol = TensorInfo(sizes(value.shape), sizes(value.stride()), value.dtype, value.device)
            elif metadata.is_size(value):
                (symbol,) = sizes([value])
            else:
                continue
            name, _, member = path.partition(".")
            traced[name] = replace(traced[name], **{member: symbol}) if member else symbol
        sizes(distance for *_, distance in metadata.neighbours(self._layout.writable, given))
        facts = plain.device, plain.dtype, MappingProxyType(traced), bool(self._capturing)
        return trace, TracedCall(*facts, _trace=trace, _plain_arguments=plain.arguments)

    def _depends_on_capture(self, policy: Policy, call: Call) -> bool:
        if call.device.type != "cuda" or self._capturing is not None:
            return False
        if policy["verify"] or policy["check_indices"]:
            return True
        return self.selector.choose(policy, call) is not self.selector.choose(policy, replace(call, capturing=True))

    def _branch_on_capture(self, *args: Any, **kwargs: Any) -> Any:
        return self._branches[torch.cuda.is_current_stream_capturing()].call(None, *args, **kwargs)

    @cached_property
    def _branches(self) -> dict[bool, "Router"]:
        return {capturing: Router(self.selector, self.through_torch, capturing) for capturing in (False, True)}

    def _served(self, policy: Policy, call: Call) -> tuple[Route, Callable[[Call], Route] | None]:
        """The route, and how to make that of other sizes if its `prepare` must see each."""
        implementation, run = self.build(policy, call)
        key = self.spec.name, str(call.device), str(call.dtype), implementation.name
        if key not in state.served:
            state.served[key] = self.selector.explain(policy, tracing.plain(call))
        verifies = policy["verify"] and not call.capturing and call.device.type != "meta"
        checks_values = self.spec.check_indices is not None and reads_values(policy, call)
        written = [list(call.arguments).index(name) for name in self.spec.written(call)]

        def guarded(run: Run) -> Route:
            if verifies:
                run = self._after(_until_passed(partial(verification.bounded, implementation)), run)
            if checks_values:
                run = self._after(self.check_values, run)
            return Route(run, itemgetter(*written) if written else None)

        is_reusable = implementation.symbolic or implementation.prepare is None
        return guarded(run), None if is_reusable else lambda later: guarded(implementation.bind(later))

    def _confirm(
        self, questions: list[Question], route: Route, rebuild: Callable[[Call], Route] | None, arguments: Arguments
    ) -> Route | None:
        call = replace(metadata_of(self.spec, arguments), capturing=bool(self._capturing))
        try:
            if any(each.ask(replace(call, capturing=each.capturing)) != each.answer for each in questions):
                return None
            return rebuild(call) if rebuild else route
        except Exception:  # the slow path meets it again, and knows whose fault it is
            return None

    def _by_name(self, function: Callable[[Arguments], Any]) -> Run:
        names = list(self.spec.signature.parameters)
        return lambda *args, **kwargs: function(dict(zip(names, args, strict=False), **kwargs))

    def _after(self, guard: Callable[[Arguments], object], run: Run) -> Run:
        def guarded(arguments: Arguments) -> Any:
            guard(arguments)
            return run(**arguments)

        return self._by_name(guarded)


def reads_values(policy: Policy, call: Call) -> bool:
    """Whether indices are checked. Reading them from a GPU synchronises, which a capture forbids."""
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
