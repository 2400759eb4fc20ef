"""A prefill's keys are split where one program would hold up the GPU, and not where the merge would cost more."""

from dataclasses import replace

import pytest
import torch

from opreg import PagedBatch, registry
from support import implementations

BLOCK = 16
MIXED = [(20, 30000)] + [(1, 2000)] * 19


def step(lengths):
    """A call of Llama 3's shape, for sequences of (queries, keys). They all read one block."""
    queries, keys = map(list, zip(*lengths, strict=True))
    batch = PagedBatch.from_lists([[0] * -(-count // BLOCK) for count in keys], keys, queries)
    key_cache, value_cache = torch.empty(2, 1, BLOCK, 8, 128, dtype=torch.float16)
    query = torch.empty(sum(queries), 32, 128, dtype=torch.float16)
    return {"query": query, "key_cache": key_cache, "value_cache": value_cache, "batch": batch}


def workspace_bytes(gpu, arguments):
    gpu.call("paged_attention", implementations("paged_attention")["triton"].spec.bind(**arguments))
    workspace = gpu.launches[0].arguments[3]
    assert [each.kernel.name for each in gpu.launches] == ["attention", "merge_parts"][: 1 + (workspace is not None)]
    return 0 if workspace is None else workspace.data.nbytes


@pytest.mark.parametrize(
    ("lengths", "options", "is_split"),
    [
        pytest.param([(64, 30000)], {}, True, id="a short chunk on a long context"),
        pytest.param(MIXED, {}, True, id="the same beside decodes"),
        pytest.param([(512, 512)] + [(1, 30000)] * 4, {}, True, id="long decodes beside a prompt"),
        pytest.param([(8, 20000)] + [(8, 3000)] * 30, {}, True, id="ragged drafts"),
        pytest.param([(400, 400)], {}, False, id="a short prompt"),
        pytest.param([(2048, 2048)] * 2, {}, False, id="long prompts"),
        pytest.param([(1024, 30000)], {}, False, id="a chunk that fills the GPU evenly"),
        pytest.param(MIXED, {"window": 128}, False, id="a window"),
        pytest.param(MIXED, {"batch_invariant": True}, False, id="batch-invariant"),
    ],
)
def test_a_prefill_is_split_by_cost(lengths, options, is_split, mock_gpu):
    assert bool(workspace_bytes(mock_gpu("h100"), step(lengths) | options)) == is_split


def test_a_wide_table_alone_does_not_split_a_batch_that_fills_the_gpu(mock_gpu):
    arguments = step(MIXED)
    assert not workspace_bytes(mock_gpu("h100"), arguments | {"batch": replace(arguments["batch"], max_kv_len=None)})


@pytest.mark.parametrize("decodes", [10, 100, 400, 1000])
def test_a_prefills_workspace_stays_within_its_stated_size(decodes, mock_gpu):
    size = workspace_bytes(mock_gpu("h100"), step([(64, 100000)] + [(1, 100)] * decodes))
    assert size <= 256 << 20 and bool(size) == (decodes < 1000)


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.interpreter), pytest.param("cuda", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("hint", [None, 1, 900, 10**6], ids=["no hint", "too low", "right", "too high"])
def test_a_skewed_mixed_batch_is_right_whatever_its_hint(hint, device):
    keys, queries = [900, 70, 0, 33, 600], [1, 40, 0, 1, 3]
    blocks = [each.tolist() for each in torch.randperm(300).split(60)]
    batch = replace(PagedBatch.from_lists(blocks, keys, queries, device=device), max_kv_len=hint)
    key_cache, value_cache = torch.randn(2, 300, BLOCK, 1, 16, dtype=torch.float16, device=device)
    query = torch.randn(sum(queries) + 2, 4, 16, dtype=torch.float16, device=device)
    options = {"sinks": torch.randn(4, device=device), "return_lse": True, "backend": "triton"}
    registry.get("paged_attention").check(query, key_cache, value_cache, batch, **options)
