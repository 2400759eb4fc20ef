"""Under torch's tracers and transforms, every operator gives the eager result or an error of opreg's."""

import warnings

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import opreg
from opreg import Inputs, InvalidInputError, PagedBatch, registry
from opreg.core.call import as_tuple, map_tensors, named_tensors
from opreg.runtime.dispatch.state import state
from support import case_arguments, need_values_under_jvp, needs_torchscript

SPECS = state.catalog.specs()
CALLS = [(op, spec.cases[0].name) for op, spec in SPECS.items()] + [
    ("rope", "in place"),
    ("attention", "views and out"),
]
calls = pytest.mark.parametrize(("op", "case"), CALLS)


@pytest.fixture(autouse=True)
def _no_implementation_is_disabled(scratch_registry):
    yield
    assert not state.editor.tables.failures


class Step(torch.nn.Module):
    """A case as a function from its tensors to its results and what it wrote."""

    def __init__(self, op, case, device):
        super().__init__()
        self.spec, self.device = SPECS[op], device
        self.make = next(each.make for each in self.spec.cases if each.name == case)
        self.example = self.spec.bind(**self.make(Inputs(device, torch.float32)))
        self.written = self.spec.written(self.spec.describe(self.example))
        self(*self.tensors(0))  # so that a remembered entry is there to be misused

    def tensors(self, seed):
        arguments = self.spec.bind(**self.make(Inputs(self.device, torch.float32, seed)))
        return [x.nan_to_num() for _, x in named_tensors(arguments)]

    def forward(self, *tensors):
        given = iter(tensors)
        arguments = map_tensors(lambda _: next(given), self.example)
        arguments |= {name: arguments[name] + 0 for name in self.written}
        results = getattr(opreg, self.spec.name)(**arguments)
        return tuple(x for x in (*as_tuple(results), *(arguments[name] for name in self.written)) if x is not None)


class Recorder(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.seen.append(function.namespace)
        return function(*args, **kwargs or {})


def under_a_mode(step, example):
    def run(*tensors):
        with Recorder() as mode:
            mode.seen = []
            results = step(*tensors)
        assert "opreg" in mode.seen
        return results

    return run


def jit_traced(step, example):
    with warnings.catch_warnings(action="ignore"):
        return torch.jit.trace(step, tuple(example))


TRACERS = {
    "make_fx": lambda step, example: make_fx(step)(*example),
    "make_fx, symbolic": lambda step, example: make_fx(step, tracing_mode="symbolic")(*example),
    "make_fx, before dispatch": lambda step, example: make_fx(step, pre_dispatch=True)(*example),
    "functionalize": lambda step, example: torch.func.functionalize(step),
    "make_fx of functionalize": lambda step, example: make_fx(torch.func.functionalize(step))(*example),
    "jit.trace": jit_traced,
    "export": lambda step, example: torch.export.export(step, tuple(example)).module(),
    "a dispatch mode": under_a_mode,
    "negated views": lambda step, example: (
        lambda *tensors: step(*(torch._neg_view(-x) if x.is_floating_point() else x for x in tensors))
    ),
}


@calls
@pytest.mark.parametrize("tracer", [pytest.param(n, marks=needs_torchscript) if "jit" in n else n for n in TRACERS])
@pytest.mark.usefixtures("either_call_path")
def test_a_traced_call_equals_the_eager_one_on_new_data(op, case, tracer, device):
    step = Step(op, case, device)
    assert_close(TRACERS[tracer](step, step.tensors(0))(*step.tensors(1)), step(*step.tensors(1)), rtol=0, atol=0)


@calls
def test_vmap_equals_a_loop(op, case, device):
    step = Step(op, case, device)
    sets = [step.tensors(seed) for seed in (1, 2)]
    actual = torch.vmap(step)(*map(torch.stack, zip(*sets, strict=True)))
    assert_close(actual, tuple(map(torch.stack, zip(*(step(*each) for each in sets), strict=True))), rtol=0, atol=0)


def test_vmap_refuses_to_write_one_cache_for_all():
    arguments = case_arguments("kv_cache_write")
    with pytest.raises(InvalidInputError, match="key_cache must be mapped too"):
        torch.vmap(lambda key: opreg.kv_cache_write(**arguments | {"key": key}) or key)(arguments["key"][None])


@calls
def test_fake_tensors_give_the_results_shapes(op, case, device):
    step = Step(op, case, device)
    tensors = step.tensors(0)
    with FakeTensorMode() as mode:
        fakes = step(*map(mode.from_tensor, tensors))
    assert [(x.shape, x.dtype) for x in fakes] == [(x.shape, x.dtype) for x in step(*tensors)]


def dual_tensors(function, primal, tangent):
    with forward_ad.dual_level():
        return [forward_ad.unpack_dual(x).tangent for x in function(forward_ad.make_dual(primal, tangent))]


def func_jvp(function, primal, tangent):
    need_values_under_jvp()
    return torch.func.jvp(function, (primal,), (tangent,))[1]


@pytest.mark.parametrize(("op", "case"), [call for call in CALLS if not SPECS[call[0]].is_backward])
@pytest.mark.parametrize("jvp", [dual_tensors, func_jvp])
def test_forward_mode_equals_finite_differences(op, case, jvp, device):
    step = Step(op, case, device)
    tensors, at = step.tensors(0), [name for name, _ in named_tensors(step.example)].index(step.spec.primary)

    def function(primary):
        return step(*tensors[:at], primary, *tensors[at + 1 :])

    tangent = step.tensors(1)[at]
    above, below = (function(tensors[at] + sign * 0.01 * tangent) for sign in (1, -1))
    for actual, high, low in zip(jvp(function, tensors[at], tangent), above, below, strict=True):
        assert_close(torch.zeros_like(high) if actual is None else actual, (high - low) / 0.02, rtol=2e-3, atol=2e-3)


def test_torch_func_and_checkpointing_give_autograds_gradients(device):
    table, positions = torch.randn(8, 8, device=device), torch.arange(3, device=device)

    def loss(x):
        query, _ = opreg.rope(positions, x, None, 8, table)
        return opreg.attention(query, x, x, causal=True, soft_cap=2.0).square().sum()

    batch = torch.randn(2, 3, 2, 8, device=device, requires_grad=True)
    expected = torch.autograd.grad(loss(batch[0]) + loss(batch[1]), batch)[0]
    found = [
        torch.vmap(torch.func.grad(loss))(batch),
        torch.stack([torch.func.jacrev(loss)(x) for x in batch]),
        torch.autograd.grad(torch.vmap(loss)(batch).sum(), batch)[0],
        torch.autograd.grad(sum(checkpoint(loss, x, use_reentrant=False) for x in batch), batch)[0],
    ]
    assert_close(found, [expected] * 4, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("strategy", ["reverse-mode", "forward-mode"])
def test_a_vectorised_jacobian_equals_a_looped_one(strategy):
    def function(x):
        return opreg.attention(opreg.rope(torch.arange(2), x, None, 4, torch.ones(2, 4))[0], x, x)

    x, jacobian = torch.randn(2, 1, 4), torch.autograd.functional.jacobian
    assert_close(jacobian(function, x, vectorize=True, strategy=strategy), jacobian(function, x), rtol=1e-3, atol=1e-4)


def test_vmap_of_a_backward_pass_equals_a_loop():
    x, weights = torch.randn(2, 1, 4, requires_grad=True), torch.randn(3, 2, 1, 4)
    out = opreg.attention(x, x, x)

    def backward(weight):
        return torch.autograd.grad(out, x, weight, retain_graph=True)[0]

    assert_close(torch.vmap(backward)(weights), torch.stack(list(map(backward, weights))))


def test_vmap_refuses_to_rotate_one_query_in_place_for_all():
    query, table = torch.ones(2, 4), torch.ones(2, 4)
    with pytest.raises(InvalidInputError, match="must be mapped too"):
        torch.vmap(lambda at: opreg.rope(at, query, None, 4, table, inplace=True)[0])(torch.eye(2).long())


@calls
@pytest.mark.parametrize("backend", ["cpp", "torch"])
def test_torchs_default_device_and_dtype_change_nothing(op, case, backend):
    step = Step(op, case, "cpu")
    tensors = step.tensors(0)
    with registry.use(prefer=[backend]):
        with torch.device("meta"), torch.autocast("cpu"):
            torch.set_default_dtype(torch.float64)
            try:
                actual = step(*tensors)
            finally:
                torch.set_default_dtype(torch.float32)
        assert_close(actual, step(*tensors), rtol=0, atol=0)


def test_the_backward_pass_is_float32_under_autocast(device):
    x = torch.randn(64, 2, 64, device=device).mul(3).requires_grad_()
    expected = torch.autograd.grad(opreg.attention(x, x.flip(0), x).square().sum(), x)
    with torch.autocast(device.type):
        assert_close(torch.autograd.grad(opreg.attention(x, x.flip(0), x).square().sum(), x), expected)


def test_a_wrong_option_is_named_under_a_tracer_too():
    with pytest.raises(InvalidInputError, match="soft_cap is 'high'"):
        make_fx(lambda x: opreg.attention(x, x, x, soft_cap="high"))(torch.ones(2, 1, 4))


@pytest.mark.parametrize("made", ["outside", "inside"])
def test_a_batchs_plans_last_through_a_compiled_step_and_no_longer(made):
    lengths_planned = []

    @registry.implement("paged_attention", backend="planner")
    def planning(query, key_cache, value_cache, batch, *, causal=True):
        if ("planner",) not in batch.plans:
            batch.plans["planner",] = lengths_planned.append(int(batch.kv_lens))
        return query.clone()

    attend, cache, table = (
        registry.get("paged_attention", backend="planner"),
        torch.ones(1, 4, 1, 8),
        torch.tensor([[0]]),
    )

    @torch.compile(fullgraph=True, backend="aot_eager")
    def step(query, lengths, batch):
        batch = batch or PagedBatch(table, lengths)
        return attend(attend(query, cache, cache, batch), cache, cache, batch)

    with torch.inference_mode():
        lengths = torch.tensor([0])
        for _ in range(3):
            lengths += 1
            step(torch.ones(1, 1, 8), lengths, PagedBatch(table, lengths) if made == "outside" else None)
    assert lengths_planned == [1, 2, 3]
