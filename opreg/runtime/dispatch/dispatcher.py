"""The slow path of a call: check it, choose an implementation, build it, and note what all that depended on."""

from array import array
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property, partial
from operator import itemgetter
from types import MappingProxyType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from opreg.config.policy import Policy
from opreg.core import tracing
from opreg.core.call import Call, TensorInfo, named_tensors
from opreg.core.dtypes import dtype_name
from opreg.core.errors import InvalidInputError
from opreg.core.forks import delaying_forks
from opreg.core.marks import marks
from opreg.core.spec import Arguments, check_call, check_option_types, check_types, check_values, metadata_of
from opreg.core.tracing import Question, Trace, TracedCall
from opreg.core.validation import is_plain
from opreg.runtime.backends.implementation import REFERENCE, Implementation, qualified
from opreg.runtime.backends.selection import Explanation, Selector
from opreg.runtime.dispatch import fastpath, verification
from opreg.runtime.dispatch.fastpath import Entries, Entry, GuardedEntry, Layout, Run
from opreg.runtime.dispatch.state import state
from opreg.runtime.tensors import metadata, temporaries
from opreg.runtime.tensors.temporaries import with_copies, without_destinations
from opreg.runtime.torch_ops import autograd, sharding, transforms
from opreg.runtime.torch_ops.library import LibraryOp

_LARGEST = torch.iinfo(torch.int64).max


class Dispatcher:
    """Makes the entries of one operator.

    capturing: whether its calls are captured in a CUDA graph; None if they may be either
    """

    def __init__(self, selector: Selector, library: LibraryOp, capturing: bool | None = None) -> None:
        self.selector, self.spec, self.memory = selector, selector.spec, state.new_memory()
        self._library, self._named = library, qualified(selector.backend, selector.variant)
        self._capturing, self._layout = capturing, Layout.of(self.spec)
        self._counts = [name for name, hint in self.spec.annotations.items() if hint in (int, int | None)]
        self._reals = [name for name, hint in self.spec.annotations.items() if hint in (float, float | None)]
        self.call = fastpath.generate(self.spec, self, state.scope.get)

    def through_torch(self, arguments: Arguments) -> Any:
        """The way for calls that torch must see. torch.compile traces this."""
        if sharding.is_sharded(arguments):
            return sharding.call(partial(self.call, None), self.spec, arguments)
        if transforms.is_differentiated():
            return self._by_reference(arguments)
        if torch.compiler.is_dynamo_compiling():  # which takes a NumPy float for an array
            reals = {name: float(arguments[name]) for name in self._reals if isinstance(arguments[name], np.ndarray)}
            return self._library(self._named, arguments | reals)
        if all(is_plain(tensor) for _, tensor in named_tensors(arguments)):
            if self._library.obstacle:
                return self._by_reference(arguments)
            if not transforms.is_recording():  # torch would turn True into 1, and takes no int past 64 bits
                check_option_types(self.spec, arguments)
                temporaries.check_destinations(self.spec, arguments)
                arguments = arguments | {name: _LARGEST for name in self._counts if (arguments[name] or 0) > _LARGEST}
        try:
            return self._library(self._named, arguments)
        except (RuntimeError, AttributeError, TypeError) as error:
            check_option_types(self.spec, arguments)  # torch's words for a wrong type do not name the cause
            if str(error).startswith("vmap: inplace"):
                raise InvalidInputError(f"{self.spec.name}: under vmap, what it writes must be mapped too") from error
            raise

    @delaying_forks()
    def dispatch(self, arguments: Arguments, entries: Entries, sizes: bytes) -> Entry:
        if len(self.memory.by_key) > fastpath.MOST_KEYS:
            self.memory.forget()
        if transforms.must_see(tensor for _, tensor in named_tensors(arguments)):
            entry = Entry(self._by_name(self._watched(arguments)))
            if sizes:  # any will do
                entries.add(GuardedEntry(Trace(array("q", sizes)).close(), entry))
            return entries.keep(sizes, entry)

        trace, call, overlaps = self._checked(arguments)
        policy, rebuild = state.policy().on(call.device), None
        is_frozen = any(temporaries.is_frozen(arguments[name]) for name in self.spec.written(call))
        if copied := self._to_copy(arguments, overlaps):
            staged = self._by_name(partial(self._staged, copied))
            entry = Entry(_unversioned(staged) if is_frozen else staged)
        elif self._depends_on_capture(policy, call):
            entry = Entry(self._branch_on_capture)
        else:
            entry, rebuild = self._served(policy, call, bool(overlaps), is_frozen)
        if not policy["verify"]:  # which checks each shape once
            confirm = partial(self._confirm, trace.questions, entry, rebuild) if trace.questions or rebuild else None
            entries.add(GuardedEntry(trace.close(), entry, confirm))
        return entries.keep(sizes, entry)

    def verify(self, arguments: Arguments) -> float:
        """Run the call on copies, and return its largest error against the reference."""
        _, traced, overlaps = self._checked(arguments)
        call = tracing.plain(traced)
        policy = state.policy().on(call.device)
        if _reads_values(policy, call):
            check_values(self.spec, arguments)
        if copied := self._to_copy(arguments, overlaps):
            arguments = without_destinations(self.spec, with_copies(arguments, copied))
            call = self.spec.describe(arguments)
        if any(pair <= set(self.spec.caches) for pair in overlaps) and not self._writes_at_once(arguments):
            arguments = with_copies(arguments, self.spec.caches)
        return verification.bounded(self._build(policy, call)[0], arguments)

    def _watched(self, arguments: Arguments) -> Callable[[Arguments], Any]:
        if self._library.obstacle or not autograd.takes(self.spec, arguments):
            return self.through_torch
        self.spec.describe(arguments)  # which names a wrong argument
        return autograd.Recorder(self.spec, self._library, self._named, arguments)

    def _by_reference(self, arguments: Arguments) -> Any:
        if not torch.compiler.is_dynamo_compiling() and not transforms.has_symbolic_sizes(arguments):
            call = self.spec.describe(arguments)
            rejected = {"all others": "torch's transform cannot see into a kernel"}
            why = Explanation(self.spec.name, str(call.device), dtype_name(call.dtype), REFERENCE, rejected)
            state.served.setdefault((why.op, why.device, why.dtype, why.backend), why)
            transforms.check_readable_values(self.spec, arguments)
        return transforms.by_reference(self.spec, arguments)

    def _build(self, policy: Policy, call: Call) -> tuple[Implementation, Run]:
        while True:
            implementation = self.selector.demand(policy, call)
            try:
                return implementation, implementation.bind(call)
            except Exception as error:  # from an import or a compiler; no kernel has run
                state.editor.mark_failed(implementation, f"preparing {self.spec.name}", error)

    def _checked(self, arguments: Arguments) -> tuple[Trace, TracedCall, list[set[str]]]:
        """The checked call, with a `Size` for each number that `metadata.read` gives, and its overlaps."""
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
        names, found = self._layout.names, metadata.neighbours(self._layout.writable, given)
        neighbours = [(names[first], names[second], sizes([distance])[0]) for first, second, distance in found]
        facts = plain.device, plain.dtype, MappingProxyType(traced), bool(self._capturing)
        check_call(self.spec, call := TracedCall(*facts, _trace=trace, _plain_arguments=plain.arguments))
        return trace, call, temporaries.overlaps(self.spec, call, neighbours)

    def _to_copy(self, arguments: Arguments, overlaps: list[set[str]]) -> set[str]:
        """The arguments that a kernel cannot be given as they are. Of an overlap, one is enough, and never a cache."""
        spec, caches = self.spec, set(self.spec.caches)
        written = {*spec.writes, *spec.destinations(arguments)} - caches
        lazy = {name for name, tensor in named_tensors(arguments) if temporaries.is_lazy(tensor)}
        return {name.partition(".")[0] for name in lazy.union(*(pair & written or pair - caches for pair in overlaps))}

    def _staged(self, copied: set[str], arguments: Arguments) -> Any:
        spec = self.spec
        in_place, inputs = set(spec.caches) - copied, copied - set(spec.writes)
        return temporaries.through_temporaries(
            spec, arguments, in_place, lambda given: self.call(None, **with_copies(given, inputs))
        )

    def _writes_at_once(self, arguments: Arguments) -> bool:
        """Whether one kernel may write caches that overlap."""
        return self.spec.apart is None or (self.spec.caches_agree is not None and self.spec.caches_agree(arguments))

    def _depends_on_capture(self, policy: Policy, call: Call) -> bool:
        if call.device.type != "cuda" or self._capturing is not None:
            return False
        if policy["verify"] or policy["check_indices"]:
            return True
        return self.selector.choose(policy, call) is not self.selector.choose(policy, replace(call, capturing=True))

    def _branch_on_capture(self, *args: Any, **kwargs: Any) -> Any:
        return self._branches[torch.cuda.is_current_stream_capturing()].call(None, *args, **kwargs)

    @cached_property
    def _branches(self) -> dict[bool, "Dispatcher"]:
        return {capturing: Dispatcher(self.selector, self._library, capturing) for capturing in (False, True)}

    def _served(
        self, policy: Policy, call: Call, caches_overlap: bool, is_frozen: bool
    ) -> tuple[Entry, Callable[[Call], Entry] | None]:
        """The entry, and how to make that of other sizes if its `prepare` must see each."""
        implementation, run = self._build(policy, call)
        key = self.spec.name, str(call.device), dtype_name(call.dtype), implementation.name
        if key not in state.served:
            state.served[key] = self.selector.explain(policy, tracing.plain(call))
        verifies = policy["verify"] and not call.capturing and call.device.type != "meta"
        checks_values = self.spec.check_indices is not None and _reads_values(policy, call)
        may_have_tangents = transforms.may_have_tangents()
        written = [list(call.arguments).index(name) for name in self.spec.written(call)]

        def guarded(run: Run) -> Entry:
            if verifies:
                run = self._after(_until_passed(partial(verification.bounded, implementation)), run)
            if caches_overlap:
                run = self._unless(self._writes_at_once, partial(self._library.apart, self._named), run)
            if is_frozen:
                run = _unversioned(run)
            if may_have_tangents:
                run = self._unless(lambda arguments: not transforms.has_tangent(arguments), self.through_torch, run)
            if checks_values:
                run = self._after(partial(check_values, self.spec), run)
            elif (skips := self.spec.skips) and not implementation.marks_skips:
                run = self._after(lambda arguments: marks.leave(self.spec.name, skips(**arguments)), run)
            return Entry(run, itemgetter(*written) if written else None)

        is_reusable = implementation.symbolic or implementation.prepare is None
        return guarded(run), None if is_reusable else lambda later: guarded(implementation.bind(later))

    def _confirm(
        self, questions: list[Question], entry: Entry, rebuild: Callable[[Call], Entry] | None, arguments: Arguments
    ) -> Entry | None:
        call = replace(metadata_of(self.spec, arguments), capturing=bool(self._capturing))
        try:
            if any(each.ask(replace(call, capturing=each.capturing)) != each.answer for each in questions):
                return None
            return rebuild(call) if rebuild else entry
        except Exception:  # the slow path meets it again, and knows whose fault it is
            return None

    def _by_name(self, function: Callable[[Arguments], Any]) -> Run:
        names = list(self.spec.signature.parameters)
        return lambda *args, **kwargs: function(dict(zip(names, args, strict=False), **kwargs))

    def _unless(self, is_usual: Callable[[Arguments], bool], detour: Callable[[Arguments], Any], run: Run) -> Run:
        return self._by_name(lambda arguments: run(**arguments) if is_usual(arguments) else detour(arguments))

    def _after(self, guard: Callable[[Arguments], object], run: Run) -> Run:
        def guarded(arguments: Arguments) -> Any:
            guard(arguments)
            return run(**arguments)

        return self._by_name(guarded)


def _unversioned(run: Run) -> Run:
    """For a call that writes a frozen tensor, which torch's own operators would write and then refuse."""

    def unversioned(*args: Any, **kwargs: Any) -> Any:
        with torch._C._AutoDispatchBelowADInplaceOrView():
            return run(*args, **kwargs)

    return unversioned


def _reads_values(policy: Policy, call: Call) -> bool:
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
