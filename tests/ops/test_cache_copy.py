"""Reading a cache back, and copying its blocks: against the writes, across devices, and under torch.compile."""

import pytest
import torch
from torch.profiler import ProfilerActivity, profile
from torch.testing import assert_close

import opreg
from opreg import InvalidInputError, registry
from opreg.runtime.dispatch import verification
from support import case_arguments


@pytest.mark.parametrize("layout", ["NHD", "HND"])
def test_a_read_undoes_a_write_to_float8(layout, device):
    key = torch.tensor([1.5, -448.0, 2.0**-9], device=device).view(3, 1, 1).repeat(1, 2, 8) / 4
    caches = torch.zeros(2, 3, 2, 2, 8, device=device).to(torch.float8_e4m3fn)
    options = {
        "slot_mapping": torch.tensor([5, 0, 2], device=device),
        "layout": layout,
        "k_scale": 0.25,
        "v_scale": 0.5,
    }
    opreg.kv_cache_write(key, key * 2, *caches, **options)
    assert_close(opreg.kv_cache_read(*caches, **options), (key.bfloat16(), key.bfloat16() * 2), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("pairs", "complaint"),
    [
        ([[0, 1], [1, 2]], "block 1 is both read and written"),
        ([[0, 2], [1, 2]], "both block 0 and block 1 to block 2"),
        ([[0, 1], [4, 2]], r"pairs\[:, 0\] holds 4, but must be from 0 to 3: source has 4 blocks"),
        ([[0, -1]], r"pairs\[:, 1\] holds -1"),
    ],
)
def test_pairs_whose_result_would_depend_on_their_order_or_that_name_no_block_are_refused(pairs, complaint):
    cache = torch.arange(4.0)
    with pytest.raises(InvalidInputError, match=complaint):
        opreg.copy_blocks(cache, cache[:], torch.tensor(pairs))
    assert cache.tolist() == [0, 1, 2, 3]


def test_between_views_that_partly_overlap_all_blocks_are_read_first(device):
    cache = torch.arange(5.0, device=device)
    opreg.copy_blocks(cache[:4], cache[1:], torch.tensor([[0, 0], [1, 1], [2, 2]], device=device))
    assert cache.tolist() == [0, 0, 1, 2, 4]


@pytest.mark.gpu
@pytest.mark.parametrize("pairs_on", ["cpu", "cuda"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_blocks_swap_out_to_the_cpu_and_back(pairs_on, dtype):
    cache = torch.randn(3, 2, 9, 16, 64, device="cuda").to(dtype)
    before, swapped = cache.float(), torch.zeros(3, 2, 4, 16, 64).to(dtype).pin_memory()
    opreg.copy_blocks(cache, swapped, torch.tensor([[8, 1], [2, 3]], device=pairs_on), dim=2)
    assert torch.equal(swapped.float()[:, :, [1, 3]], before[:, :, [8, 2]].cpu())
    opreg.copy_blocks(swapped, cache, torch.tensor([[1, 0], [3, 5]], device=pairs_on), dim=2)
    opreg.copy_blocks(cache, cache, torch.tensor([[0, 7]], device=pairs_on), dim=2)
    assert torch.equal(cache.float(), before[:, :, [8, 1, 2, 3, 4, 2, 6, 8, 8]])


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_a_copy_on_write_makes_no_temporary_of_the_caches_size(compiled):
    def fork(cache, pairs):
        opreg.copy_blocks(cache, cache, pairs, dim=1)

    torch.compiler.reset()
    run, cache = torch.compile(fork, fullgraph=True, dynamic=True) if compiled else fork, torch.randn(2, 1000, 64)
    expected = cache[:, [0, 0, 2, 2, 4, 4, 6, 6, 8, 8, 10]]
    run(cache, torch.arange(6).view(3, 2).clone())
    pairs = torch.arange(2, 10).view(4, 2).clone()
    profiler = profile(activities=[ProfilerActivity.CPU], profile_memory=True)
    with torch.compiler.set_stance("fail_on_recompile"), profiler:
        run(cache, pairs)
    assert torch.equal(cache[:, :11], expected)
    assert max([0, *(event.cpu_memory_usage for event in profiler.events())]) < cache.nbytes / 10


@pytest.mark.parametrize(
    ("op", "case"), [("copy_blocks", "copy on write, all layers"), ("rope_mla_write", "only padding")]
)
def test_a_check_of_a_huge_cache_copies_only_the_touched_blocks(op, case, monkeypatch):
    monkeypatch.setattr(verification, "LARGEST_COPY", 1000)
    arguments, spec = case_arguments(op, case), registry.get(op)._dispatcher.spec
    (name,) = spec.caches
    assert verification.compacted(spec, arguments)[name].numel() < arguments[name].numel() / 2
    assert registry.get(op).check(**arguments) == 0
