"""Right answers at the edges of FlashInfer's kernels. All calls are bfloat16 at head size 128, to build little."""

import math
import sys
from importlib.util import find_spec
from itertools import accumulate

import pytest
import torch

from opreg import PagedBatch, registry

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not find_spec("flashinfer"), reason="needs FlashInfer")]
DEVICE = "cuda"


def run(op, *arguments, **options):
    return registry.get(op, backend="flashinfer")(*arguments, **options)


def rows(*shape):
    return torch.randn(*shape, 128, dtype=torch.bfloat16, device=DEVICE)


def indices(values):
    return torch.tensor(list(values), dtype=torch.int32, device=DEVICE)


def assert_attends(out, query, key, value, causal=False, scale=128**-0.5):
    """Against torch's own attention in float64. The tensors are [..., tokens, heads, 128]."""
    queries, keys = query.shape[-3], key.shape[-3]
    mask = torch.ones(queries, keys, dtype=torch.bool, device=DEVICE).tril(keys - queries) if causal else None
    group = query.shape[-2] // key.shape[-2]
    heads = query, key.repeat_interleave(group, dim=-2), value.repeat_interleave(group, dim=-2)
    expected = torch.nn.functional.scaled_dot_product_attention(
        *(each.double().transpose(-3, -2) for each in heads), attn_mask=mask, scale=scale
    ).transpose(-3, -2)
    bound = 2 * torch.finfo(out.dtype).eps * expected.abs().amax(-1, keepdim=True)
    assert ((out.double() - expected).abs() <= bound).all()


def test_a_write_finds_its_slots_when_tokens_times_block_size_pass_32_bits():
    block_size, tokens = 2**18 + 1, 20_000
    key, value = rows(2, tokens, 1)
    slots = torch.randperm(2 * block_size, device=DEVICE)[:tokens]
    caches = torch.zeros(2, 2, block_size, 1, 128, dtype=torch.bfloat16, device=DEVICE)
    run("kv_cache_write", key, value, *caches, slots)
    assert torch.equal(caches.flatten(1, 2)[:, slots], torch.stack([key, value]))
    assert caches.any(dim=-1).sum() == 2 * tokens


def test_a_batch_finds_its_blocks_when_they_hold_more_than_2_to_the_32_slots():
    block_size, sequences = 2**18 + 1, 17_000
    query, (key_cache, value_cache) = rows(sequences, 1), rows(2, 2, block_size, 1)
    blocks = torch.randint(2, (sequences,), device=DEVICE)
    batch = PagedBatch(blocks[:, None], indices([3] * sequences))
    out, lse = run("paged_attention", query, key_cache, value_cache, batch, return_lse=True)
    key, value = key_cache[:, :3][blocks], value_cache[:, :3][blocks]
    assert_attends(out[:, None], query[:, None], key, value)
    scores = (query.double() * key[:, :, 0].double()).sum(-1) * 128**-0.5
    torch.testing.assert_close(lse[:, 0].double(), scores.logsumexp(-1), rtol=0, atol=0.01)


@pytest.mark.parametrize("invalid", [math.inf, math.nan, 0.0])
@pytest.mark.parametrize("length", [20, 150])
def test_a_packed_sequence_ignores_what_its_neighbour_holds(length, invalid):
    query, key, value = rows(2 * length, 4), rows(2 * length, 2), rows(2 * length, 2)
    key[length + 1] = value[length] = invalid
    bounds = indices([0, length, 2 * length])
    out = run("attention", query, key, value, cu_seqlens_q=bounds, cu_seqlens_k=bounds)
    assert_attends(out[:length], query[:length], key[:length], value[:length])


@pytest.mark.parametrize("queries", [1, 150])
def test_a_paged_sequence_ignores_the_rest_of_its_last_block(queries):
    query, caches = rows(queries, 4), rows(2, 1, 256, 2)
    caches[:, :, 170:] = math.nan
    out = run("paged_attention", query, *caches, PagedBatch(indices([[0]]), indices([170]), indices([0, queries])))
    assert_attends(out, query, *caches[:, 0, :170], causal=True)


@pytest.mark.parametrize("form", ["paged", "packed"])
def test_a_plan_may_outgrow_flashinfers_own_buffer(form):
    """3000 sequences of 112 heads take 9.4 MB."""
    lengths = [150] + [1] * 3000
    bounds = indices([0, *accumulate(lengths)])
    query, key, value = rows(3150, 112), rows(3150, 2), rows(3150, 2)
    if form == "packed":
        out = run("attention", query, key, value, causal=True, cu_seqlens_q=bounds, cu_seqlens_k=bounds)
    else:
        caches = rows(2, len(lengths), 160, 2)
        for cache, new in zip(caches, (key, value), strict=True):
            cache[0, :150], cache[1:, 0] = new[:150], new[150:]
        batch = PagedBatch(indices(range(len(lengths)))[:, None], indices(lengths), bounds)
        out = run("paged_attention", query, *caches, batch)
    assert_attends(out[:150], query[:150], key[:150], value[:150], causal=True)
    assert_attends(out[-9:, None], query[-9:, None], key[-9:, None], value[-9:, None])


@pytest.mark.parametrize(("heads", "kv_heads"), [(128, 1), (96, 3)])
def test_many_heads_and_few_queries_over_keys_that_are_split(heads, kv_heads):
    query, key, value = rows(8, heads), rows(1000, kv_heads), rows(1000, kv_heads)
    assert_attends(run("attention", query, key, value, causal=True), query, key, value, causal=True)


def test_a_decode_with_more_kv_heads_than_the_gpu_holds_blocks():
    query, key, value = rows(1, 2200), rows(260, 2200), rows(260, 2200)
    assert_attends(run("attention", query, key, value), query, key, value)


@pytest.mark.parametrize("scale", [2.0**-60, 2.0**16])
def test_the_smallest_and_the_largest_scale(scale):
    """Small integers make every score exact, however it is summed."""
    query, key, value = rows(5, 2).round(), rows(40, 2).round(), rows(40, 2)
    assert_attends(run("attention", query, key, value, scale=scale), query, key, value, scale=scale)


@pytest.mark.parametrize(("cap", "same_as_scale"), [(2.0**-60, 0.0), (1e6, 128**-0.5), (2.0**60, 128**-0.5)])
def test_a_tiny_cap_levels_the_scores_and_a_huge_one_leaves_them(cap, same_as_scale):
    query, key, value = rows(5, 2), rows(40, 2), rows(40, 2)
    assert_attends(run("attention", query, key, value, soft_cap=cap), query, key, value, scale=same_as_scale)


def test_a_window_of_any_size_hides_nothing_even_with_more_queries_than_keys():
    query, caches = rows(9, 2), rows(2, 1, 16, 2)
    batch = PagedBatch(indices([[0]]), indices([4]), indices([0, 9]))
    out = run("paged_attention", query, *caches, batch, window=sys.maxsize)
    assert not out[:5].any()
    assert_attends(out[5:], query[5:], *caches[:, 0, :4], causal=True)


def test_a_merge_skips_a_part_with_an_infinite_lse_and_keeps_a_nan():
    lse_a = torch.tensor([math.inf, -math.inf, math.inf, math.nan, 3e38], device=DEVICE)
    lse_b = torch.tensor([2.0, 2.0, -math.inf, 2.0, -3e38], device=DEVICE)
    out_a, out_b = rows(2, 5)
    out_a[:3] = out_b[2] = math.nan
    out, lse = run("merge_attention", out_a, lse_a, out_b, lse_b)
    expected = torch.stack([out_b[0], out_b[1], torch.zeros_like(out_b[0]), out_b[2], out_a[4]])
    torch.testing.assert_close(out, expected, rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(lse.cpu(), torch.tensor([2.0, 2.0, -math.inf, math.nan, 3e38]), equal_nan=True)
