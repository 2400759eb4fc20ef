"""Arguments that overlap: all inputs are read first, then the caches are written, then the other results."""

import random

import pytest
import torch
from torch.testing import assert_close

import opreg
import opreg_reference as reference
from opreg import Inputs, InvalidInputError, registry
from opreg.core.call import TensorInfo, as_tuple, map_tensors
from opreg.runtime.dispatch.dispatcher import Dispatcher
from opreg.runtime.dispatch.state import state
from opreg.runtime.tensors.overlap import are_disjoint
from support import case_arguments, only, targets

SPECS = state.catalog.specs()
# operator, case, and the arguments that are cut from one buffer
TANGLES = [
    ("rope", "in place", ("query", "key")),
    ("mrope", "interleaved", ("query", "key")),
    ("kv_cache_write", "plain", ("key", "value", "key_cache")),
    ("kv_cache_write", "plain", ("key_cache", "value_cache")),
    ("rope_kv_write", "plain", ("query", "key", "value")),
    ("rope_kv_write", "plain", ("value", "key_cache", "value_cache")),
    ("attention", "views and out", ("query", "key", "value", "out")),
    ("paged_attention", "views and out", ("query", "out")),
    ("rope_mla_write", "plain", ("query_pe", "latent", "cache")),
    ("rms_norm", "out", ("x", "weight", "out")),
    ("add_rms_norm", "in place", ("x", "residual")),
    ("act_and_mul", "out", ("x", "out")),
]


def tangled(op, case, names, device, seed):
    """The buffer, and the call. With seed 0, the views all begin at its start."""
    arguments, draw = case_arguments(op, case, device, torch.float16), random.Random(seed)
    buffer = Inputs(device, torch.float16, seed).normal(max(arguments[name].numel() for name in names) + 1024)
    for name in names:
        start = draw.choice([0, 8, 128, 512, 1024]) if seed else 0
        arguments[name] = buffer[start:][: arguments[name].numel()].view(arguments[name].shape)
    if "slot_mapping" in arguments:  # the first slots lie where the other views do
        arguments["slot_mapping"].copy_(torch.arange(len(arguments["slot_mapping"])))
    return buffer, arguments


def as_if_on_copies(op, arguments):
    spec, copies = SPECS[op], map_tensors(torch.clone, arguments)
    results = as_tuple(spec.reference(**copies))
    slots = arguments.get("slot_mapping")
    for name in sorted(spec.written(spec.describe(arguments)), key=lambda name: name not in spec.caches):
        if name in spec.caches:
            arguments[name].flatten(0, 1)[slots] = copies[name].flatten(0, 1)[slots]
        else:
            arguments[name].copy_(copies[name])
    return results


@pytest.mark.parametrize(
    ("tangle", "backend", "device"),
    [
        pytest.param(tangle, *target.values, marks=target.marks, id=f"{tangle[0]}-{'-'.join(tangle[2])}-{target.id}")
        for tangle in TANGLES
        for target in targets(tangle[0], interpreter=True)
    ],
)
def test_overlapping_arguments_give_what_copies_give(tangle, backend, device):
    for seed in range(4):
        (actual, ours), (expected, theirs) = (tangled(*tangle, device, seed) for _ in range(2))
        with only(backend):
            registry.get(tangle[0])(**ours)
        as_if_on_copies(tangle[0], theirs)
        assert_close(actual, expected, rtol=5e-3, atol=5e-3)


@pytest.mark.parametrize("way", ["eager", "compiled", "autograd", "verified"])
def test_one_tensor_as_query_and_key_is_rotated_once(way, device):
    table, positions = torch.randn(4, 8, device=device), torch.arange(4, device=device)

    def step(x):
        opreg.rope(positions, rows := x * 1, rows, 8, table, inplace=True)
        return rows

    x = torch.randn(4, 8, device=device, requires_grad=way == "autograd")
    with registry.use(verify=way == "verified"):
        actual = (torch.compile(step, fullgraph=True, backend="aot_eager") if way == "compiled" else step)(x)
    assert torch.equal(actual, reference.rope(positions, x, None, 8, table)[0])


@pytest.mark.parametrize("tangle", TANGLES, ids=lambda tangle: tangle[0])
def test_check_takes_overlapping_arguments_and_leaves_them_alone(tangle):
    buffer, arguments = tangled(*tangle, "cpu", seed=1)
    before = buffer.clone()
    assert registry.get(tangle[0]).check(**arguments) < 0.01
    assert torch.equal(buffer, before)


@pytest.mark.parametrize("op", SPECS)
def test_the_views_that_engines_pass_are_never_copied(op, scratch_registry, monkeypatch):
    monkeypatch.delattr(Dispatcher, "_staged")
    for case in (case for case in SPECS[op].cases if not case.large and not case.bad_indices):
        dtype = torch.float16 if torch.float16 in case.dtypes else case.dtypes[0]
        registry.get(op, backend="reference")(**case_arguments(op, case.name, dtype=dtype))


def test_a_latent_cache_is_written_by_one_kernel(scratch_registry):
    launches = []

    @registry.implement("kv_cache_write", backend="mine", features=["strided", "value_size"])
    def counted(key, value, key_cache, value_cache, slot_mapping):
        launches.append(reference.kv_cache_write(key, value, key_cache, value_cache, slot_mapping))

    rows, cache = torch.randn(2, 1, 12), torch.zeros(1, 2, 1, 12)
    registry.get("kv_cache_write", backend="mine")(rows, rows[..., :8], cache, cache[..., :8], torch.arange(2))
    assert (len(launches), torch.equal(cache[0], rows)) == (1, True)


def test_views_said_to_interleave_share_no_element():
    draw, buffer, proofs = random.Random(0), torch.arange(400, dtype=torch.int32), 0
    for _ in range(3000):
        a, b = (
            buffer.as_strided([draw.randint(1, 4) for _ in range(3)], draw.choices([1, 2, 4, 8, 12, 24], k=3), start)
            for start in draw.sample(range(12), 2)
        )
        if are_disjoint(TensorInfo.of(a), TensorInfo.of(b), b.data_ptr() - a.data_ptr()):
            proofs += 1
            assert not torch.isin(a.flatten(), b.flatten()).any()
    assert proofs > 100


def test_a_written_view_is_refused_only_if_its_own_elements_share_memory():
    buffer, table = torch.randn(16), torch.randn(3, 2)
    with pytest.raises(InvalidInputError, match="query is a view whose elements may share memory"):
        opreg.rope(torch.arange(3), buffer.as_strided((3, 2), (1, 1)), None, 2, table, inplace=True)
    woven = buffer.as_strided((3, 2), (2, 3))
    expected = reference.rope(torch.arange(3), woven, None, 2, table)[0]
    assert torch.equal(opreg.rope(torch.arange(3), woven, None, 2, table, inplace=True)[0], expected)


@pytest.mark.parametrize(
    ("residual", "complaint"),
    [
        (lambda: torch.randn(8).expand(4, 8), "an expanded view"),
        (lambda: torch.randn(11).as_strided((4, 8), (1, 1)), "a view whose elements may share memory"),
        (lambda: torch.randn(4, 8, requires_grad=True), "a leaf that requires a gradient"),
        (lambda: torch.randn(5, 8, requires_grad=True)[1:], "a leaf that requires a gradient"),
        (torch.inference_mode()(lambda: torch.randn(4, 8)), "an inference tensor"),
    ],
)
def test_under_autograd_nothing_is_written_unless_all_can_be(residual, complaint):
    x = torch.randn(4, 8, requires_grad=True) * 1
    before = x.detach().clone()
    with pytest.raises(InvalidInputError, match=f"add_rms_norm: residual is {complaint}"):
        opreg.add_rms_norm(x, residual(), torch.ones(8), inplace=True)
    assert torch.equal(x, before)


@pytest.mark.parametrize(("backend", "device"), targets("kv_cache_write"))
@pytest.mark.parametrize("overlap", [False, True])
def test_a_cache_from_inference_mode_is_written_outside_it(backend, device, overlap):
    with torch.inference_mode():
        caches = torch.ones(2, 2, 16, 2, 64, device=device, dtype=torch.float16)
    rows = caches[0, 1, :3] if overlap else torch.ones_like(caches[0, 1, :3])
    with only(backend):
        opreg.kv_cache_write(rows * 2, rows, *caches, torch.arange(3, device=device))
    assert caches[:, 0, :4, 0, 0].tolist() == [[2, 2, 2, 1], [1, 1, 1, 1]]
