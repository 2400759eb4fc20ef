"""Compiling a graph that writes to its inputs, such that it is right for any views that it is later called with.

torch.compile guards neither on where an input lies in its storage nor on which inputs share one, yet it builds both
into the graph. So the compiler gets each written input, and each that shares its storage, as a tensor of its own at
offset 0. An input that is a slice of another, as MLA's values are of its cache, is cut from that one inside the graph.
Each call checks that its inputs overlap in just those ways. If they do not, the graph runs without the compiler.
"""

import copy
import logging
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import cache, lru_cache
from itertools import combinations
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from opreg.core.call import TensorInfo
from opreg.core.validation import is_plain
from opreg.runtime.tensors.overlap import Slices, are_disjoint, slices_of

log = logging.getLogger("opreg")
Compiler = Callable[[fx.GraphModule, list[Any]], Callable[..., Any]]


class Overlap(NamedTuple):
    """Two inputs, by their places, that may share elements."""

    whole: int
    part: int
    slices: Slices | None  # None unless `part` is a slice of `whole`


def note_written(tensor: Tensor) -> None:
    """Tell torch.compile, if it is tracing, that the graph writes this tensor."""
    if torch.compiler.is_dynamo_compiling():
        from torch._dynamo.comptime import comptime

        comptime(_note_local)
        return
    dynamo = sys.modules.get("torch._dynamo.symbolic_convert")  # importing it would take seconds
    tracer = dynamo and getattr(dynamo.tls, "current_tx", None)
    if tracer is None or tracer.output.export or torch.compiler.is_exporting() or not torch._C._has_storage(tensor):
        return
    if not isinstance(tracer.output.compiler_fn, _AnyViews):
        tracer.output.compiler_fn = _AnyViews(tracer.output.compiler_fn)
    tracer.output.compiler_fn.written.add(tensor.untyped_storage())


def _note_local(context: Any) -> None:
    note_written(context.get_local("tensor").as_fake())


class _AnyViews:
    """Stands in for the backend of torch.compile, for one graph."""

    def __init__(self, backend: Compiler) -> None:
        self._backend = backend
        self.__name__ = getattr(backend, "__name__", type(backend).__name__)
        self.compiler_fn = getattr(backend, "compiler_fn", backend)  # where Dynamo looks for the user's choice
        self.written: set[torch.UntypedStorage] = set()  # of Dynamo's fake tensors

    def __call__(self, module: fx.GraphModule, examples: list[Any]) -> Callable[..., Any]:
        nodes = module.graph.find_nodes(op="placeholder")
        fakes = {place: nodes[place].meta["example_value"] for place, x in enumerate(examples) if _has_memory(x)}
        written = {place for place, fake in fakes.items() if fake.untyped_storage() in self.written}
        if not written:
            return self._backend(module, examples)
        watched = [place for place in fakes if place in written or not isinstance(examples[place], torch.nn.Parameter)]
        names, expected = list(map(_name, nodes)), _overlaps(examples, watched, written)
        for whole, part, slices in expected:
            if slices is None or examples[whole].requires_grad or examples[part].requires_grad:
                _say_uncompiled((names[whole], names[part]), "overlap")
                return module.forward
        uncompiled = fx.GraphModule(module, copy.deepcopy(module.graph))
        addressed = sorted(written) if _addresses_storage(module) else []
        moved = {place for group in _groups(examples, watched, written) for place in group}
        moved |= {place for place in written if examples[place].storage_offset()}
        _cut_inside(module, nodes, expected)
        given = [_stand_in(fakes[place]) if place in moved else x for place, x in enumerate(examples)]
        compiled = self._backend(module, given)

        def run(*inputs: Any) -> Any:
            if (found := _overlaps(inputs, watched, written)) != expected:
                places = {place for each in {*found} ^ {*expected} for place in (each.whole, each.part)}
                _say_uncompiled(tuple(names[place] for place in places), "overlap differently in its calls")
            elif inner := tuple(names[place] for place in addressed if inputs[place].storage_offset()):
                _say_uncompiled(inner, "lie inside a larger storage, which it addresses with as_strided")
            else:
                return compiled(*inputs)
            return uncompiled(*inputs)

        return run


def _has_memory(value: object) -> bool:
    return isinstance(value, Tensor) and is_plain(value) and torch._C._has_storage(value)


def _name(node: fx.Node) -> str:
    return str(node.target).removeprefix("L_").rstrip("_")


@cache
def _say_uncompiled(names: tuple[str, ...], reason: str) -> None:
    message = "opreg: a graph runs uncompiled, since it writes to its inputs and these %s: %s. Make the views inside it"
    log.warning(message, reason, ", ".join(sorted(names)))


def _addresses_storage(module: fx.GraphModule) -> bool:
    """The offset of `as_strided` counts from the storage's start, which a stand-in moves."""
    graphs = (each.graph for each in module.modules() if isinstance(each, fx.GraphModule))
    return any("as_strided" in str(node.target) for graph in graphs for node in graph.nodes)


def _stand_in(fake: Tensor) -> Tensor:
    """A fake tensor of the same symbolic shape and strides that begins a storage of its own."""
    mode = torch._guards.TracingContext.get().fake_mode
    assert mode
    with mode, torch.inference_mode(False), torch.enable_grad():
        own = torch.empty_strided(fake.shape, fake.stride(), dtype=fake.dtype, device=fake.device)
        if fake.requires_grad and not fake.is_leaf:
            return own.copy_(torch.empty_like(own, requires_grad=True))
        return own.requires_grad_(fake.requires_grad)


def _cut_inside(module: fx.GraphModule, nodes: Sequence[fx.Node], overlaps: Sequence[Overlap]) -> None:
    """Replace each part by a view of its whole. The part's placeholder then gives only its shape."""
    graph, aten = module.graph, torch.ops.aten
    for whole, part, slices in overlaps:
        given, view, users = nodes[part], nodes[whole], list(nodes[part].users)
        with graph.inserting_before(nodes[-1].next):
            shape = [
                graph.call_function(aten.sym_size.int, (given, dim)) for dim in range(given.meta["example_value"].dim())
            ]
            for dim, start, match in slices or ():
                view = graph.call_function(torch.narrow, (view, dim, start, 1 if match is None else shape[match]))
            view = graph.call_function(aten.view.default, (view, shape))
        view.meta["example_value"] = given.meta["example_value"]
        for user in users:
            user.replace_input_with(given, view)
    module.recompile()


def _groups(inputs: Sequence[Any], watched: Sequence[int], written: Collection[int]) -> list[list[int]]:
    """The inputs of each storage that has several, one at least written."""
    by_storage = defaultdict(list)
    for place in watched:
        by_storage[inputs[place].untyped_storage()].append(place)
    return [group for group in by_storage.values() if len(group) > 1 and any(place in written for place in group)]


def _overlaps(inputs: Sequence[Any], watched: Sequence[int], written: Collection[int]) -> list[Overlap]:
    found: list[Overlap] = []
    for group in _groups(inputs, watched, written):
        tensors = [inputs[place] for place in group]
        origin = tensors[0].storage_offset() * tensors[0].itemsize
        views = [(x.storage_offset() * x.itemsize - origin, x.shape, x.stride(), x.dtype, x.device) for x in tensors]
        found += _overlaps_of(tuple(group), tuple(views))
    return found


@lru_cache(1024)
def _overlaps_of(places: tuple[int, ...], views: tuple[tuple[Any, ...], ...]) -> list[Overlap]:
    start = {place: view[0] for place, view in zip(places, views, strict=True)}
    info = {place: TensorInfo(*view[1:]) for place, view in zip(places, views, strict=True)}
    found, wholes = [], list[int]()
    for part in sorted((place for place in places if info[place].numel()), key=lambda place: -info[place].numel()):
        for whole in wholes:
            if (slices := slices_of(info[whole], info[part], start[part] - start[whole])) is not None:
                found.append(Overlap(whole, part, slices))
                break
        else:
            wholes.append(part)
    for first, second in combinations(wholes, 2):
        if not are_disjoint(info[first], info[second], start[second] - start[first]):
            found.append(Overlap(first, second, None))
    return sorted(found, key=lambda each: each[:2])
