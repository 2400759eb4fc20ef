"""Operators and layers under torch.compile, with Inductor, dynamic token counts and random data."""

from functools import partial

import numpy as np
import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from opreg import InvalidInputError, PagedBatch, get_rope, registry, reshape_and_cache
from opreg.core.call import named_tensors
from opreg.runtime.dispatch.state import state
from opreg.runtime.dispatch.verification import scratch_copy
from opreg.runtime.operator import declarations
from support import case_arguments

SPECS = state.catalog.specs()
CALLS = [(op, spec.cases[0].name) for op, spec in SPECS.items()] + [
    ("rope", "no key"),
    ("rope", "views of one QKV"),
    ("mrope", "interleaved"),
    ("rope_kv_write", "norms, interleaved MRoPE"),
    ("attention", "views and out"),
    ("attention", "packed with hints"),
    ("paged_attention", "prefill and decode"),
    ("paged_attention", "every mask"),
    ("paged_attention", "query scale"),
    ("paged_attention", "query scale, float16 out"),
    ("attention", "batch-invariant"),
    ("rms_norm", "out is x"),
    ("add_rms_norm", "in place"),
    ("rope_mla_write", "norm, 128 heads"),
    ("kv_cache_read", "to float32"),
]


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def arguments_of(op, case, device):
    arguments = case_arguments(op, case, device, torch.float16)
    for _, tensor in named_tensors(arguments):
        if tensor.is_floating_point():
            tensor.copy_(tensor.float().nan_to_num())
    return arguments


@pytest.mark.parametrize(("op", "case"), CALLS)
def test_the_registered_operator_passes_opcheck(op, case, device):
    library_op, arguments = declarations[SPECS[op]].library, arguments_of(op, case, device)
    values = [x.clone() if torch.is_tensor(x) else x for x in library_op.schema.flatten(arguments)]
    for slot, value in zip(library_op.schema.slots, values, strict=True):
        if SPECS[op].gradient and slot.name in SPECS[op].gradient.of and value is not None:
            value.requires_grad_()
    checks = ["test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"]
    if arguments[SPECS[op].primary].itemsize > 1:  # this one compares the inputs with `allclose`, which lacks float8
        checks.append("test_schema")
    assert set(torch.library.opcheck(library_op.op, (None, *values), test_utils=checks).values()) == {"SUCCESS"}


@pytest.mark.parametrize(("op", "case"), CALLS)
def test_a_compiled_call_equals_the_eager_one(op, case, device):
    operator, arguments = registry.get(op), arguments_of(op, case, device)
    eager, traced = scratch_copy(SPECS[op], arguments), scratch_copy(SPECS[op], arguments)
    compiled = torch.compile(lambda given: operator(**given), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(traced), operator(**eager), rtol=0, atol=0)
    torch.testing.assert_close(dict(named_tensors(traced)), dict(named_tensors(eager)), rtol=0, atol=0)


def split(qkv):
    return qkv.view(len(qkv), 8, 64).split([4, 2, 2], dim=1)


def step(fused, layer, positions, slots, table, lengths, query, key, value, key_cache, value_cache):
    if fused:
        registry.get("rope_kv_write")(
            positions, query, key, value, 64, layer.cos_sin_cache, key_cache, value_cache, slots
        )
    else:
        layer(positions, query, key, inplace=True)
        registry.get("kv_cache_write")(key, value, key_cache, value_cache, slots)
    return registry.get("paged_attention")(query, key_cache, value_cache, PagedBatch(table, lengths), soft_cap=5.0)


@pytest.mark.parametrize("fused", [False, True], ids=["separate", "fused"])
@pytest.mark.parametrize("views", ["made inside", "made outside", "made in inference mode", "of two caches"])
def test_a_layer_on_views_compiles_once_and_copies_no_cache(fused, views, device):
    layer = get_rope(64, rotary_dim=64, max_position=64, base=10000).to(device)
    compiler = partial(torch.compile, fullgraph=True, dynamic=True)

    def whole(indices, qkv, cache, inner=step):
        return inner(fused, layer, *indices, *split(qkv), cache[0], cache[1])

    compiled = compiler(whole) if views == "made inside" else partial(whole, inner=compiler(step))
    compiled = torch.inference_mode(views == "made in inference mode")(compiled)
    for tokens in (5, 9, 33):
        positions, table = (
            torch.randint(16, (tokens,), device=device),
            torch.randperm(1000, device=device)[:tokens, None].clone(),
        )
        indices = positions, table[:, 0] * 16 + positions, table, positions + 1
        qkv = torch.randn(tokens, 512, device=device).half()
        with torch.inference_mode(views == "made in inference mode"):
            cache = torch.randn(2, 1000, 16, 2, 64, device=device).half()
        theirs = qkv.clone(), cache.clone()
        ours = qkv, [half.clone() for half in cache] if views == "of two caches" else cache
        with torch.compiler.set_stance("default" if tokens == 5 else "fail_on_recompile"):
            actual, expected = compiled(indices, *ours), whole(indices, *theirs)
        torch.testing.assert_close((actual, qkv, *ours[1]), (expected, theirs[0], *theirs[1]), rtol=0, atol=0)

    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        compiled(indices, *ours)
    allocations = [event.cpu_memory_usage for event in profiler.events()]
    on_gpu = torch.cuda.max_memory_allocated() - before if device.type == "cuda" else 0
    workspace = 2**22 if device.type == "cuda" else 0
    assert max(*allocations, on_gpu - workspace) < ours[1][0].nbytes / 2


def test_layers_compile_whole(device):
    layer = get_rope(64, rotary_dim=32, max_position=64, base=1e4, rope_scaling={"mrope_section": [4, 6, 6]}).to(device)

    def model(positions, query, key, cache, slots):
        query, key = layer(positions, query, key, slots)
        reshape_and_cache(key, query, cache, slots)
        return query, layer.forward_native(positions, query, None)[0]

    positions, slots = torch.randint(32, (3, 7), device=device), torch.arange(7, device=device)
    query, key = torch.randn(2, 7, 2, 64, device=device)
    caches = torch.zeros(2, 2, 3, 2, 16, 64, device=device).unbind()
    results = [
        run(positions, query, key, cache, slots)
        for run, cache in zip((torch.compile(model, fullgraph=True, dynamic=True), model), caches, strict=True)
    ]
    torch.testing.assert_close((results[0], caches[0]), (results[1], caches[1]), rtol=0, atol=0)


def test_checks_and_selection_happen_when_the_compiled_call_runs(scratch_registry):
    @registry.implement("rope", backend="marked", features=["strided"])
    def marked(positions, query, key, head_size, cos_sin_cache):
        return torch.full_like(query, 7), None

    rope, table, query = registry.get("rope"), torch.rand(4, 8), torch.randn(2, 8)
    compiled = torch.compile(
        lambda positions: rope(positions, query, None, 8, table)[0], fullgraph=True, backend="aot_eager"
    )
    with registry.use(prefer=["torch"]):
        assert (compiled(torch.tensor([0, 1])) != 7).all()
    with registry.use(prefer=["marked"]):
        assert (compiled(torch.tensor([0, 1])) == 7).all()
    with pytest.raises(InvalidInputError, match="positions holds 4"):
        compiled(torch.tensor([0, 4]))


def test_an_option_may_be_a_numpy_float():
    norm, x, weight = registry.get("rms_norm"), torch.randn(3, 8), torch.randn(8)
    compiled = torch.compile(lambda eps: norm(x, weight, eps), fullgraph=True, backend="aot_eager")
    for eps in (0.5, 2.0):
        assert torch.equal(compiled(np.float64(eps)), norm(x, weight, eps))
