"""`cpp` attention on random ragged batches. `sweep_processors.py` has the other instruction sets."""

from itertools import pairwise

import pytest
import torch
from torch import bfloat16, float8_e4m3fn, float8_e5m2, float16, float32

from opreg import Inputs, PagedBatch, registry
from opreg.ops.attention.cases import paged
from ragged_batches import check_on_cpp, random_batch


def paged_attention(**arguments):
    return registry.get("paged_attention", backend="cpp")(**arguments)


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize(
    ("dtype", "traits"),
    [
        (float32, {}),
        (bfloat16, {"soft_cap": 2.0}),
        (bfloat16, {"sizes": (37, 91)}),
        (float16, {"cache_dtype": float8_e4m3fn, "k_scale": 0.5, "v_scale": 3.0}),
    ],
)
def test_random_ragged_batches_give_the_references_result(dtype, traits):
    check_on_cpp(range(30), dtype, **traits)


@pytest.mark.parametrize("seed", range(12))
def test_the_bits_do_not_depend_on_the_number_of_threads(threads, seed):
    arguments, results = random_batch(seed), []
    for count in (1, 2, 7):
        threads(count)
        results.append(paged_attention(**arguments))
    torch.testing.assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)


def test_an_invariant_sequence_is_split_alike_in_any_batch():
    arguments = paged.call(Inputs("cpu", float32), (3000, 2500, 40000), (1, 20, 8), batch_invariant=True)
    batch, together = arguments["batch"], paged_attention(**arguments)
    for i, (start, stop) in enumerate(pairwise(batch.cu_seqlens_q.tolist())):
        own = PagedBatch(batch.block_table[i, None], batch.kv_lens[i, None], torch.tensor([0, stop - start]))
        alone = paged_attention(**arguments | {"query": arguments["query"][start:stop], "batch": own})
        assert torch.equal(alone, together[start:stop])


@pytest.mark.parametrize("queries", [1, 20])
@pytest.mark.parametrize("cache_dtype", [float8_e4m3fn, float8_e5m2])
def test_every_float8_code_is_read_as_torch_reads_it(cache_dtype, queries):
    """Each of two sequences has one key, so its result is that key's value."""
    values = torch.arange(256, dtype=torch.uint8).view(cache_dtype).view(2, 1, 1, 128)
    batch = PagedBatch(torch.tensor([[0], [1]]), torch.tensor([1, 1]))
    query = torch.zeros(2, queries, 128, dtype=float16)
    out = paged_attention(query=query, key_cache=torch.zeros_like(values), value_cache=values, batch=batch)
    torch.testing.assert_close(out, values[:, 0].half().expand_as(out), rtol=0, atol=0, equal_nan=True)
