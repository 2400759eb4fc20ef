"""Running one call on a backend and on the reference, each on its own copy of the arguments."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from opreg.core.call import Call, TensorInfo, as_tuple, map_tensors, named_tensors
from opreg.core.errors import ParityError
from opreg.core.inputs import MARGIN_BYTES
from opreg.core.spec import OUT, Arguments, OpSpec
from opreg.runtime.backends.implementation import Implementation
from opreg.runtime.dispatch.comparison import bits, largest_error

LARGEST_COPY = 2**26  # bytes; a check of a user's call shares or compacts what is larger


def bounded(implementation: Implementation, arguments: Arguments) -> float:
    """Check a user's call, whose caches may fill the device."""
    spec = implementation.spec
    arguments = compacted(spec, arguments)
    run = implementation.bind(spec.describe(arguments))
    return against_reference(implementation, arguments, lambda copies: run(**copies))


def against_reference(implementation: Implementation, arguments: Arguments, run: Callable[[Arguments], Any]) -> float:
    """Return the largest error of `run`, or raise ParityError if it is too large or in the wrong place."""
    spec = implementation.spec
    call = spec.describe(arguments)
    with torch.no_grad():
        theirs, ours = scratch_copy(spec, arguments), scratch_copy(spec, arguments)
        expected, actual = spec.reference(**ours), run(theirs)
        try:
            outputs = _pair_outputs(spec, call, (actual, theirs), (expected, ours))
            errors = [_judge(implementation, call, name, *pair) for name, pair in outputs.items()]
            for name in spec.written(call):
                bits(theirs[name]).copy_(bits(ours[name]))
            unchanged(theirs, ours)
        except ParityError as error:
            where = f"backend {implementation.name!r} is wrong on {spec.name}"
            raise ParityError(f"{where}: {error}\n  the call, on {call.device}: {call}") from None
    return max(errors, default=0.0)


def unchanged(actual: Arguments, expected: Arguments) -> None:
    """Raise ParityError unless two copies of the same arguments agree in every byte of their storages."""
    for (name, got), (_, wanted) in zip(named_tensors(actual), named_tensors(expected), strict=True):
        shared = got.untyped_storage().data_ptr() == wanted.untyped_storage().data_ptr()
        if not shared and not torch.equal(_bytes(got), _bytes(wanted)):
            raise ParityError(f"it wrote to memory that is no output, in or around {name}")


def compacted(spec: OpSpec, arguments: Arguments) -> Arguments:
    written = spec.written(spec.describe(arguments))
    is_huge = any(len(_span([arguments[name]])) > LARGEST_COPY for name in written)
    return spec.compact(arguments) if is_huge and spec.compact else arguments


def scratch_copy(spec: OpSpec, arguments: Arguments) -> Arguments:
    """Copies with the same strides, alignment and overlaps. Huge tensors that are only read are shared."""
    written = {id(arguments[name]) for name in spec.written(spec.describe(arguments))}
    by_storage = defaultdict(list)
    for _, tensor in named_tensors(arguments):
        by_storage[tensor.untyped_storage().data_ptr()].append(tensor)
    copies = {}
    for views in by_storage.values():
        span = _span(views)
        if len(span) <= LARGEST_COPY or any(id(view) in written for view in views):
            storage = _bytes(views[0])[span.start : span.stop].clone().untyped_storage()
            for view in views:
                offset = view.storage_offset() - span.start // view.itemsize
                copies[id(view)] = view.new_empty(0).set_(storage, offset, view.shape, view.stride())
    return map_tensors(lambda tensor: copies.get(id(tensor), tensor), arguments)


def _pair_outputs(
    spec: OpSpec, call: Call, actual: tuple[Any, Arguments], expected: tuple[Any, Arguments]
) -> dict[str, tuple[Tensor, Tensor]]:
    """Each output's two versions, once the backend's results prove to be of the reference's form."""
    (got, theirs), (wanted, ours) = actual, expected
    if _form(got) != _form(wanted):
        raise ParityError(f"it returns {_form(got)}, but the reference returns {_form(wanted)}")
    outputs = {name: (theirs[name], ours[name]) for name in spec.written(call)}
    inputs = {t.untyped_storage().data_ptr(): name for name, t in named_tensors(theirs) if t.numel()}
    for number, (x, y) in enumerate(zip(as_tuple(got), as_tuple(wanted), strict=True)):
        if y is None:
            continue
        name = spec.results[number] if number < len(spec.results) else f"{OUT}{number}"
        if source := next((key for key in spec.written(call) if ours[key] is y), None):
            if (x.data_ptr(), x.stride()) != (theirs[source].data_ptr(), theirs[source].stride()):
                raise ParityError(f"it returns a new tensor, but must return {source} itself")
        elif x.untyped_storage().data_ptr() in inputs:
            raise ParityError(f"its result {name} shares memory with {inputs[x.untyped_storage().data_ptr()]}")
        elif not x.is_contiguous():
            raise ParityError(f"its result {name} is not contiguous")
        else:
            outputs[name] = x, y
    return outputs


def _judge(implementation: Implementation, call: Call, name: str, actual: Tensor, expected: Tensor) -> float:
    tolerance = implementation.spec.tolerance(call, name)
    if decode := implementation.spec.decode:
        actual, expected = decode(call, name, actual), decode(call, name, expected)
    exact = tolerance.same_bits and implementation.same_bits
    return largest_error(name, actual, expected, None if exact else tolerance)


def _form(result: Any) -> str:
    if isinstance(result, tuple):
        return f"({', '.join(map(_form, result))})"
    return f"{TensorInfo.of(result)} on {result.device}" if isinstance(result, Tensor) else repr(result)


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


def _span(views: Iterable[Tensor]) -> range:
    """The bytes of one storage that `views` lie in, with a margin, starting at an aligned offset."""
    starts, stops = [], []
    for view in views:
        reach = sum((size - 1) * stride for size, stride in zip(view.shape, view.stride(), strict=True))
        starts.append(view.storage_offset() * view.itemsize)
        stops.append(starts[-1] + (reach + 1) * view.itemsize * (view.numel() > 0))
    return range(max(0, min(starts) // MARGIN_BYTES - 1) * MARGIN_BYTES, max(stops) + MARGIN_BYTES)
