"""The `cuda` backend, beyond the matrix."""

import pytest
import torch

from opreg import Inputs, PagedBatch, registry
from opreg.core.call import named_tensors
from opreg.ops.attention.cases import dense as dense
from opreg.ops.kv_cache.cases import rope_write as rope_kv_write
from opreg.ops.kv_cache.cases import write as kv_cache
from opreg.ops.rope import cases as rope
from opreg.runtime.dispatch.comparison import bits
from opreg_cuda import nvcc
from support import case_arguments


@pytest.mark.gpu
def test_without_nvcc_triton_serves(monkeypatch, tmp_path):
    monkeypatch.setattr(nvcc, "installed", list)
    monkeypatch.setenv("OPREG_CACHE_DIR", str(tmp_path))
    why = registry.get("rope").explain(**case_arguments("rope", device="cuda"))
    assert (why.backend, why.rejected["cuda"][:14]) == ("triton", "nvcc not found")


@pytest.mark.gpu
@pytest.mark.parametrize(("op", "case"), [("rope", "in place"), ("kv_cache_write", "e4m3"), ("rope_kv_write", "norms")])
def test_a_call_in_place_allocates_nothing(op, case):
    arguments = case_arguments(op, case, "cuda", torch.bfloat16)
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    registry.get(op)(**arguments)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before


@pytest.mark.gpu
@pytest.mark.parametrize("soft_cap", [1.0, 20.0, 30.0, 50.0, 1e4])
@pytest.mark.parametrize("std", [1.0, 4.0, 7.0, 30.0])
def test_the_caps_polynomial_gives_way_to_tanh_without_a_seam(soft_cap, std):
    arguments = dense.call(
        Inputs("cuda", torch.float16), 300, 1500, std=std, soft_cap=soft_cap, causal=True, return_lse=True
    )
    assert registry.get("attention").check(**arguments, backend="cuda") < 0.02


def room_for(tokens):
    return {"tokens": tokens, "blocks": tokens // 16 + 5}


LAUNCHES = {
    "rope": lambda inputs, tokens: rope.call(inputs, (tokens,), (29, 7), rotary_dim=96, inplace=True),
    "mrope": lambda inputs, tokens: rope.call(
        inputs, (tokens,), (29, 7), sections=(24, 20, 20), interleaved=True, inplace=True
    ),
    "kv_cache_write": lambda inputs, tokens: kv_cache.call(inputs, heads=15, sizes=(192, 128), **room_for(tokens)),
    "rope_kv_write": lambda inputs, tokens: rope_kv_write.call(
        inputs, heads=(21, 7), cache_dtype=torch.float8_e4m3fn, k_scale=0.3, **room_for(tokens)
    ),
}


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [2, 33, 301, 2001, 9001])
@pytest.mark.parametrize("op", LAUNCHES)
def test_each_size_of_launch_gives_the_references_bits(op, tokens):
    calls = {backend: LAUNCHES[op](Inputs("cuda", torch.bfloat16), tokens) for backend in ("cuda", "reference")}
    for backend, arguments in calls.items():
        registry.get(op, backend=backend)(**arguments)
    for (name, actual), (_, expected) in zip(*map(named_tensors, calls.values()), strict=True):
        assert torch.equal(bits(actual), bits(expected)), name


@pytest.mark.gpu
@pytest.mark.parametrize("variant", ["decode", "hopper", "general"])
def test_indices_read_before_the_kernel_ahead_has_ended_are_not_trusted(variant):
    """In a graph on Hopper, all later kernels start during the slow prefill, before a write changes their indices."""
    if variant == "hopper" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    inputs, attend = Inputs("cuda", torch.float16), registry.get("paged_attention", backend="cuda", variant=variant)
    slow = dense.call(inputs, 128, 2048, (1, 1), batch_invariant=True)
    old, new = (torch.stack([torch.randperm(64)[:8] + 1 for _ in range(3)]).cuda() for _ in range(2))
    positions, slots, lengths = indices = old.clone()
    preamble_call = rope_kv_write.call(inputs, 8) | {"positions": positions, "slot_mapping": slots}
    caches = [preamble_call[name].normal_() for name in ("key_cache", "value_cache")]
    batch = PagedBatch(torch.arange(4).cuda().expand(8, 4), lengths)
    as_row, as_cache = new.view(torch.float16).view(1, 1, -1), indices.view(torch.float16).view(1, 1, 1, -1)
    spare, first_slot = torch.empty_like(as_cache), slots.new_zeros(1)
    changed = [indices, preamble_call["query"], *caches]
    before = [tensor.clone() for tensor in changed]

    def step():
        registry.get("attention", backend="cuda", variant="general")(**slow)  # which never splits it
        registry.get("kv_cache_write")(as_row, as_row, as_cache, spare, first_slot)
        registry.get("rope_kv_write")(**preamble_call)
        return attend(preamble_call["query"], *caches, batch)

    indices.copy_(new)
    expected = step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = step()
    for tensor, contents in zip(changed, before, strict=True):
        tensor.copy_(contents)
    graph.replay()
    assert torch.equal(out, expected)
