"""A new token count or length reuses an earlier choice, and still meets every check and every `declines`."""

from array import array
from dataclasses import replace

import pytest
import torch

import opreg
import opreg_reference as reference
from opreg import Case, Inputs, InvalidInputError, OpSpec, registry
from opreg.core import machine, tracing
from opreg.core.call import map_tensors
from opreg.ops.workload import Recurrence, Workload
from opreg.runtime.dispatch import dispatcher
from opreg.runtime.dispatch.fastpath import Layout
from opreg.runtime.dispatch.state import state
from opreg.runtime.tensors import metadata
from support import case_arguments, only, targets

pytestmark = pytest.mark.usefixtures("scratch_registry", "either_call_path")
SPECS = state.catalog.specs()
MODEL = Workload(query_heads=4, kv_heads=2, hidden_size=128, intermediate_size=256, latent_size=512)
RECURRENCE = Recurrence((1, 2), (64, 32))
STEPPED = [op for op, spec in SPECS.items() if spec.workload]


@pytest.fixture
def selections(monkeypatch):
    """Has an item for each call that took the slow path."""
    found, close = [], tracing.Trace.close
    monkeypatch.setattr(tracing.Trace, "close", lambda trace: found.append(trace) or close(trace))
    return found


def step(op, tokens, device):
    """A server's call: `tokens` decodes with a length, a block table and hints of their own."""
    model = replace(MODEL, tokens=tokens, context=100 + 7 * tokens, sections=(16, 24, 24) if op == "mrope" else None)
    model = replace(model, recurrence=RECURRENCE if "state" in SPECS[op].writes else None)
    arguments = SPECS[op].workload(Inputs(device, torch.float16), model)
    if op == "paged_attention":
        arguments["batch"] = replace(arguments["batch"], max_q_len=1, max_kv_len=model.context)
    return arguments | {"query": arguments["query"][:1]} if op == "attention" else arguments


@pytest.mark.parametrize(
    ("op", "backend", "device"),
    [pytest.param(op, *each.values, marks=each.marks, id=f"{op}-{each.id}") for op in STEPPED for each in targets(op)],
)
def test_new_sizes_are_served_rightly_without_a_new_selection(op, backend, device, selections):
    counts = []
    with only(backend):
        for tokens in (3, 4, 9, 17):
            ours, theirs = step(op, tokens, device), step(op, tokens, device)
            actual, expected = registry.get(op)(**ours), getattr(reference, op)(**theirs)
            caches = [[arguments[name] for name in SPECS[op].writes] for arguments in (ours, theirs)]
            torch.testing.assert_close((actual, caches[0]), (expected, caches[1]), rtol=0.01, atol=0.01, equal_nan=True)
            counts.append(len(selections))
    assert counts == counts[:1] * 4


@pytest.mark.parametrize("backend", ["cuda", "triton"])
@pytest.mark.parametrize("op", STEPPED)
def test_a_gpu_backends_verdict_holds_for_other_sizes(op, backend):
    def traced(tokens):
        trace, call, _ = registry.get(op)._dispatcher._checked(SPECS[op].bind(**step(op, tokens, "meta")))
        return trace, replace(call, device=torch.device("cuda", 0))

    with machine.imagining(machine.KNOWN_GPUS["h100"]):
        trace, call = traced(3)
        for variant in state.catalog.variants(SPECS[op], backend):
            assert variant.symbolic
            if not variant.declines_call(call):
                break
    guard = trace.close().passes
    assert all(guard(array("q", traced(tokens)[0].values).tobytes()) for tokens in (4, 17, 200))


def test_every_check_is_still_made_for_new_sizes():
    table = torch.rand(8, 4)
    for tokens in (3, 4):
        opreg.rope(torch.arange(tokens), torch.ones(tokens, 8), None, 4, table)
    with pytest.raises(InvalidInputError, match=r"must be of shape \[5, "):
        opreg.rope(torch.arange(5), torch.ones(6, 8), None, 4, table)
    with pytest.raises(InvalidInputError, match="positions holds 8"):
        opreg.rope(torch.arange(9), torch.ones(9, 8), None, 4, table)
    for hint in (5, 6):
        opreg.attention(*torch.ones(3, 2, 1, 4), max_kv_len=hint)
    with pytest.raises(InvalidInputError, match="max_kv_len is -1"):
        opreg.attention(*torch.ones(3, 2, 1, 4), max_kv_len=-1)


def served(tokens):
    return opreg.attention(*torch.ones(3, tokens, 1, 4)).mean().round().item()


@pytest.mark.parametrize("symbolic", [False, True])
def test_a_strangers_declines_is_obeyed_at_every_size(symbolic, selections):
    def declines(call):
        assert symbolic or type(call.query.shape[0]) is int
        return "dislikes these" if call.query.shape[0] % 5 == 3 else None

    @registry.implement("attention", backend="mine", declines=declines, symbolic=symbolic)
    def marked(query, key, value, *, causal=False):
        return torch.full_like(query, 7)

    with registry.use(prefer=["mine", "torch"]):
        assert [served(tokens) for tokens in range(2, 20)] == [1 if n % 5 == 3 else 7 for n in range(2, 20)]
    assert len(selections) == 2


def test_a_strangers_prepare_sees_each_shape_once(selections):
    seen = []

    @registry.implement("attention", backend="mine", prepare=lambda call: seen.append(call) or call.query.shape[0])
    def marked(tokens, query, key, value, *, causal=False):
        return torch.full_like(query, tokens)

    with registry.use(prefer=["mine"]):
        assert [served(tokens) for tokens in (5, 6, 5, 7, 6)] == [5, 6, 5, 7, 6]
    assert (len(seen), len(selections)) == (3, 1)


def test_a_rule_on_tokens_is_obeyed_at_every_size():
    registry.implement("attention", backend="mine")(lambda query, key, value, *, causal=False: query * 7)
    with registry.use(prefer=["torch"], rules=[{"min_tokens": 4, "max_tokens": 6, "prefer": ["mine"]}]):
        assert [served(tokens) for tokens in range(2, 9)] == [1, 1, 7, 7, 7, 1, 1]


def test_a_strangers_validate_is_obeyed_at_every_size(selections):
    def twice(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    def validate(call):
        if call.x.shape == (13,):
            raise InvalidInputError("x is unlucky")

    cases = [Case("plain", lambda inputs: {"x": inputs.normal(3)})]
    registry.declare(OpSpec("twice", twice, primary="x", cases=cases, validate=validate))
    operator = registry.get("twice", backend="reference")
    assert [operator(torch.ones(size)).sum() for size in (3, 4, 14)] == [6, 8, 28]
    assert len(selections) == 1
    with pytest.raises(InvalidInputError, match="twice: x is unlucky"):
        operator(torch.ones(13))


@pytest.mark.parametrize("op", SPECS)
def test_the_trace_numbers_sizes_as_the_reader_does(op):
    for case in (case for case in SPECS[op].cases if not case.large and torch.float16 in case.dtypes):
        arguments, layout = case_arguments(op, case.name, dtype=torch.float16), Layout.of(SPECS[op])
        _, sizes = metadata.read(layout.writable, *layout.values(arguments))
        assert memoryview(sizes).cast("q").tolist() == registry.get(op)._dispatcher._checked(arguments)[0].values


def test_calls_that_differ_in_more_than_sizes_differ_in_kind():
    x = torch.ones(2, 2)
    values = [x, x.half(), x[0], x.to("meta"), x.clone().requires_grad_(), torch._neg_view(x)]
    values += [None, 1, 1.0, 2.0, True, "1", (1,), (1.0,), 2**70, 2**71]
    assert len({metadata.read(0, value)[0] for value in values}) == len(values)
    assert metadata.read(0, x)[0] == metadata.read(0, torch.ones(5, 9).T)[0]


def test_what_is_remembered_is_bounded(monkeypatch):
    monkeypatch.setattr(dispatcher.fastpath, "MOST_KEYS", 4)
    monkeypatch.setattr(dispatcher.fastpath, "MOST_SIZES", 4)
    arguments, operator = case_arguments("attention", "decode"), registry.get("attention", backend="torch")
    for number in range(1, 12):
        operator(**map_tensors(torch.clone, arguments) | {"scale": 1 / number})
    for number in range(1, 12):
        operator(**arguments | {"max_kv_len": number})
    kinds = operator._dispatcher.memory.by_key
    assert max(len(kinds), *(len(entries.exact) for entries in kinds.values())) <= 5
