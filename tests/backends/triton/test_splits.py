"""Which tile a call takes, and that its keys are split only where one program would hold up the GPU."""

from dataclasses import replace

import pytest
import torch

from opreg import PagedBatch, registry
from opreg_triton.division import Division
from support import implementations

BLOCK = 16
MIXED = [(20, 30000)] + [(1, 2000)] * 19
each_device = pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.interpreter), pytest.param("cuda", marks=pytest.mark.gpu)]
)


def step(lengths):
    """A call of Llama 3's shape, for sequences of (queries, keys). They all read one block."""
    queries, keys = map(list, zip(*lengths, strict=True))
    batch = PagedBatch.from_lists([[0] * -(-count // BLOCK) for count in keys], keys, queries)
    key_cache, value_cache = torch.empty(2, 1, BLOCK, 8, 128, dtype=torch.float16)
    query = torch.empty(sum(queries), 32, 128, dtype=torch.float16)
    return {"query": query, "key_cache": key_cache, "value_cache": value_cache, "batch": batch}


def launched(gpu, arguments):
    """The rows of the call's tile, and the bytes of its workspace."""
    gpu.launches.clear()
    gpu.call("paged_attention", implementations("paged_attention")["triton"].spec.bind(**arguments))
    *_, traits = given = gpu.launches[0].arguments
    size = 0 if given[3] is None else given[3].nbytes
    assert [each.kernel.name for each in gpu.launches] == ["attention", "merge_parts"][: 1 + bool(size)]
    return traits.tile_rows, size


@pytest.mark.parametrize(
    ("lengths", "options", "rows", "is_split"),
    [
        pytest.param([(1, 30000)], {}, 16, True, id="a long decode"),
        pytest.param([(1, 200)] * 4, {}, 16, False, id="short decodes"),
        pytest.param([(1, 1500)] * 64, {}, 16, False, id="decodes that fill the GPU"),
        pytest.param([(8, 20000)] + [(8, 3000)] * 30, {}, 64, True, id="ragged drafts"),
        pytest.param([(64, 30000)], {}, 128, True, id="a short chunk on a long context"),
        pytest.param(MIXED, {}, 64, True, id="a short chunk beside decodes"),
        pytest.param([(512, 512)] + [(1, 30000)] * 4, {}, 64, True, id="long decodes beside a prompt"),
        pytest.param([(200, 200)], {}, 64, False, id="a short prompt"),
        pytest.param([(4096, 4096)] * 2, {}, 128, False, id="long prompts"),
        pytest.param([(1056, 30000)], {}, 128, False, id="a chunk that fills the GPU evenly"),
        pytest.param([(1100, 30000)], {}, 128, True, id="a chunk that would leave a second wave nearly empty"),
        pytest.param(MIXED, {"window": 128}, 64, False, id="a window"),
        pytest.param(MIXED, {"batch_invariant": True}, 128, False, id="batch-invariant"),
    ],
)
def test_the_tile_and_the_split_follow_the_lengths(lengths, options, rows, is_split, mock_gpu):
    tile_rows, size = launched(mock_gpu("h100"), step(lengths) | options)
    assert (tile_rows, bool(size)) == (rows, is_split)


@pytest.mark.parametrize("decodes", [0, 10, 1000])
@pytest.mark.parametrize("queries", [64, 1100, 2200, 8192])
def test_the_workspace_stays_within_its_stated_size(queries, decodes, mock_gpu):
    _, size = launched(mock_gpu("h100"), step([(queries, 100000)] + [(1, 100)] * decodes))
    assert size <= 120e6


def test_after_a_short_decode_and_a_short_prefill_no_length_compiles_anything(mock_gpu):
    gpu = mock_gpu("h100")
    launched(gpu, step([(2, 20)]))
    launched(gpu, step([(20, 20)]))
    assert len(gpu.compiled) == 4
    for lengths in ([(2, 30000)], MIXED, [(4096, 4096)] * 2):
        launched(gpu, step(lengths))
    assert len(gpu.compiled) == 4


@each_device
@pytest.mark.parametrize(("parts", "queries"), [(2, 3), (3, 40), (4, 13), (5, 13), (16, 3), (17, 3), (35, 3)])
def test_any_number_of_parts_is_merged(parts, queries, device, monkeypatch):
    monkeypatch.setattr(Division, "spare_slots", lambda _, load, tile: parts * load.tiles(tile))
    batch = PagedBatch.from_lists([torch.randperm(280).tolist()], [128 * parts], [queries], device=device)
    key_cache, value_cache = torch.randn(2, 280, BLOCK, 1, 24, dtype=torch.float16, device=device)
    query = 3 * torch.randn(queries, 3, 24, dtype=torch.float16, device=device)
    registry.get("paged_attention").check(query, key_cache, value_cache, batch, return_lse=True, backend="triton")


@each_device
@pytest.mark.parametrize("hint", [None, 1, 900, 10**6], ids=["no hint", "too low", "right", "too high"])
def test_a_skewed_mixed_batch_is_right_whatever_its_hint(hint, device):
    keys, queries = [900, 70, 0, 33, 600], [1, 40, 0, 1, 3]
    blocks = [each.tolist() for each in torch.randperm(300).split(60)]
    batch = replace(PagedBatch.from_lists(blocks, keys, queries, device=device), max_kv_len=hint)
    key_cache, value_cache = torch.randn(2, 300, BLOCK, 1, 16, dtype=torch.float16, device=device)
    query = torch.randn(sum(queries) + 2, 4, 16, dtype=torch.float16, device=device)
    options = {"sinks": torch.randn(4, device=device), "return_lse": True, "backend": "triton"}
    registry.get("paged_attention").check(query, key_cache, value_cache, batch, **options)


@each_device
def test_many_heads_run_in_groups_and_are_split_too(device, monkeypatch):
    monkeypatch.setattr(Division, "spare_slots", lambda *_: 2)
    batch = PagedBatch.from_lists([[17], list(range(17))], [3, 260], device=device)
    key_cache, value_cache = torch.randn(2, 18, BLOCK, 36, 16, dtype=torch.float16, device=device)
    query = torch.randn(2, 36, 16, dtype=torch.float16, device=device)
    registry.get("paged_attention").check(query, key_cache, value_cache, batch, backend="triton")
