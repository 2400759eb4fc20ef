"""A write that a device loses is reported later, by name and once. Without a GPU, the kernels are emulated."""

from dataclasses import replace

import pytest
import torch

import opreg
from backends.cuda import emulated
from opreg import InvalidInputError, PagedBatch, registry
from opreg.core.marks import marks
from opreg.runtime.dispatch.state import state
from support import case_arguments, implementations, only, python

WRITES = ["kv_cache_write", "rope_kv_write", "mla_cache_write", "rope_mla_write"]
GPU = [pytest.param(name, marks=pytest.mark.gpu) for name in ("cuda", "triton", "flashinfer", "torch")]
WAYS = [
    "the spec",
    pytest.param("interpreted", marks=pytest.mark.interpreter),
    pytest.param("emulated", marks=pytest.mark.sweep),
    *GPU,
]


@pytest.fixture(params=WAYS)
def way(request):
    return request.param


def arguments_for(way, op, case=None):
    is_real = way in ("cuda", "triton", "flashinfer", "torch")
    return case_arguments(op, case, "cuda" if is_real else "cpu", torch.float16)


def is_reported(way, op, arguments):
    """Makes the call without the CPU's check of its indices."""
    if way not in ("the spec", "emulated") and way.replace("interpreted", "triton") not in implementations(op):
        pytest.skip(f"that backend has no {op}")
    if way == "the spec":
        marks.leave(op, state.catalog.spec(op).skips(**arguments))
    elif way == "interpreted":
        implementation = implementations(op)["triton"]
        implementation.bind(implementation.spec.describe(arguments))(**arguments)
    elif way == "emulated":
        emulated.bind(op, arguments)(**arguments)
    else:
        with only(way):
            registry.get(op)(**arguments)
    try:
        opreg.check_writes()
    except InvalidInputError as error:
        assert str(error).startswith(f"{op}: ")
        opreg.check_writes()
        return True
    return False


@pytest.mark.parametrize("index", [torch.int32, torch.int64])
@pytest.mark.parametrize("layout", [None, "misaligned"])
@pytest.mark.parametrize("op", WRITES)
def test_a_slot_beyond_the_cache_is_reported_and_padding_is_not(op, layout, index, way):
    arguments = arguments_for(way, op, layout)
    cache = arguments["cache" if "mla" in op else "key_cache"]
    capacity, limits = cache.shape[0] * cache.shape[1], torch.iinfo(index)
    beyond = [capacity, limits.max, *([2**32 + 1, 2**32 - 1] if index == torch.int64 else [])]
    for slot in [capacity - 1, -1, -2, limits.min, *beyond]:
        slots = torch.tensor([0, slot], dtype=index, device=cache.device)
        assert is_reported(way, op, arguments | {"slot_mapping": slots}) == (slot in beyond), slot


@pytest.mark.parametrize("op", WRITES)
def test_a_scale_that_destroys_the_rows_is_reported(op, way):
    arguments = arguments_for(way, op, "e4m3 that overflows" if "mla" in op else "e4m3")
    for scale in (0.5, 1e-30, 0.0, -1.0, torch.inf, torch.nan):
        given = {"scale" if "mla" in op else "v_scale": torch.tensor([scale], device=arguments["slot_mapping"].device)}
        assert is_reported(way, op, arguments | given) == (scale not in (0.5, 1e-30)), scale


@pytest.mark.parametrize("op", ["causal_conv1d", "gated_delta_rule"])
@pytest.mark.parametrize(
    ("field", "values", "is_lost"),
    [
        ("slots", [4, -1, -(2**40)], False),
        ("slots", [4, 5, 0], True),
        ("slots", [4, 2**32 + 1, 0], True),
        ("save_slots", [-1] * 23 + [4], False),
        ("save_slots", [-1] * 10 + [5] + [-1] * 13, True),
        ("cu_seqlens_q", [0, 0, 20, 22], False),
        ("cu_seqlens_q", [1, 1, 21, 24], True),
        ("cu_seqlens_q", [0, 21, 2, 24], True),
        ("cu_seqlens_q", [0, -9, 21, 2**33], True),
    ],
)
def test_a_bad_slot_or_bound_of_a_state_batch_is_reported(op, field, values, is_lost, way):
    arguments = arguments_for(way, op)
    batch = replace(arguments["batch"], **{field: torch.tensor(values, device=arguments["state"].device)})
    assert is_reported(way, op, arguments | {"batch": batch}) == is_lost


@pytest.mark.parametrize(
    ("case", "change", "is_lost"),
    [
        ("rotation", {"cache_seqlens": [9, 0, 9]}, False),
        ("rotation", {"cache_seqlens": [10, 0, 9]}, True),
        ("rotation", {"cache_seqlens": [0, -1, 0]}, True),
        ("rotation", {"cache_seqlens": [0, 0, 2**63 - 1]}, True),
        ("no table", {"cache_seqlens": [8, 8, 9]}, True),
        ("plain", {"block_table": [[99, -1, 99], [0, 99, 99], [99, 99, 9]]}, False),
        ("plain", {"block_table": [[0, 1, 2], [10, 3, 4], [5, 6, 7]]}, True),
        ("packed", {"cu_seqlens_k": [0, 0, 7, 7]}, False),
        ("packed", {"cu_seqlens_k": [0, 0, 8, 8]}, True),
        ("packed", {"cu_seqlens_k": [1, 2, 3, 4]}, True),
        ("packed", {"cu_seqlens_k": [0, 2, 1, 4]}, True),
    ],
)
def test_an_appended_token_without_room_is_reported(case, change, is_lost, way):
    arguments = arguments_for(way, "kv_cache_append", case)
    change = {name: torch.tensor(values, device=arguments["key"].device) for name, values in change.items()}
    assert is_reported(way, "kv_cache_append", arguments | change) == is_lost


@pytest.mark.parametrize(
    ("change", "is_lost"),
    [
        ({"kv_lens": [12, 0, 6]}, False),
        ({"kv_lens": [13, 4, 6]}, True),
        ({"kv_lens": [9, 3, 6]}, True),
        ({"kv_lens": [-1, 4, 6]}, True),
        ({"block_table": [[-1, -1, 0], [1, -1, -1], [-1, 2, 3]]}, False),
        ({"block_table": [[0, 1, -1], [2, 3, 4], [5, 6, 7]]}, True),
        ({"cu_seqlens_q": [0, 1, 5, 12]}, True),
        ({"cu_seqlens_q": [1, 1, 5, 11]}, True),
    ],
)
def test_a_token_that_cannot_be_located_is_reported(change, is_lost, way):
    arguments = arguments_for(way, "locate_tokens")
    change = {name: torch.tensor(values, device=arguments["kv_lens"].device) for name, values in change.items()}
    assert is_reported(way, "locate_tokens", arguments | change) == is_lost


MANY = [[block, 200 + block] for block in range(200)]


@pytest.mark.parametrize(
    ("pairs", "within", "is_lost"),
    [
        ([[0, 1], [0, 2], [0, 1], [0, 0]], True, False),
        ([[0, 1], [1, 2]], False, False),
        (MANY, True, False),
        ([[0, 400]], False, True),
        ([[-1, 0]], False, True),
        ([[0, 1], [2, 1]], False, True),
        ([[0, 1], [1, 2]], True, True),
        ([*MANY, [0, 399]], False, True),
    ],
    ids=["repeats", "a chain between caches", "many", "no target", "no source", "two sources", "a chain", "far apart"],
)
def test_a_copy_that_is_skipped_or_mixed_with_another_is_reported(pairs, within, is_lost, way):
    device = arguments_for(way, "copy_blocks")["target"].device
    source, target = torch.randn(2, 400, 64, device=device).half()
    pairs = torch.tensor(pairs, device=device)
    arguments = {"source": source, "target": source if within else target, "pairs": pairs, "dim": 0}
    assert is_reported(way, "copy_blocks", arguments) == is_lost


def test_the_next_call_raises_before_it_writes():
    marks.leave("kv_cache_write", torch.tensor([False, True]))
    marks.leave("copy_blocks", torch.tensor([True]))
    x, out = torch.ones(1, 8), torch.zeros(1, 4)
    with pytest.raises(InvalidInputError, match=r"^copy_blocks, kv_cache_write: an earlier call lost a write"):
        opreg.act_and_mul(x, out=out)
    assert not out.any()
    assert opreg.act_and_mul(x, out=out).all()


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["cuda", "triton", "torch"])
def test_a_replay_reports_the_slots_that_it_is_given(backend):
    rows, caches = torch.randn(2, 1, 64, device="cuda"), torch.zeros(2, 2, 16, 1, 64, device="cuda")
    batch, graph = PagedBatch.from_lists([[0], [1]], [3, 5], device="cuda"), torch.cuda.CUDAGraph()

    def step():
        registry.get("kv_cache_write", backend=backend)(rows, rows, *caches, batch.locate(2, 16)[1])

    step()
    with torch.cuda.graph(graph):
        step()
    for block, culprit in [(2, "kv_cache_write"), (1, None), (-1, "PagedBatch.locate"), (1, None)]:
        batch.block_table[1] = block
        graph.replay()
        torch.cuda.synchronize()
        if culprit:
            with pytest.raises(InvalidInputError, match=f"^{culprit}: "):
                step()
        opreg.check_writes()


FIRST_IN_A_CAPTURE_THEN_FORKED = """
import os, torch, opreg
batch, graph = opreg.PagedBatch.from_lists([[0]], [9], device="cuda"), torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    batch.locate(1, 4)
graph.replay()
torch.cuda.synchronize()
if not os.fork():
    opreg.registry.get("act_and_mul", backend="torch")(torch.ones(1, 8))
    os._exit(0)
assert os.wait()[1] == 0
opreg.check_writes()
"""


@pytest.mark.gpu
def test_the_marks_may_begin_in_a_capture_and_do_not_reach_a_forked_child():
    assert "InvalidInputError: locate_tokens: an earlier" in python("-c", FIRST_IN_A_CAPTURE_THEN_FORKED).stderr
