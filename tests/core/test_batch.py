"""A step's batch from a scheduler's lists, and the positions and slots of its new tokens."""

import numpy
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx

import opreg
import opreg_reference
from opreg import InvalidInputError, PagedBatch
from support import DEVICES, only, targets


def located(batch, num_tokens, block_size):
    return [each.tolist() for each in batch.locate(num_tokens, block_size)]


@pytest.mark.parametrize("device", DEVICES)
@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 9)), max_size=6), st.integers(1, 17), st.integers(0, 3))
def test_locate_equals_a_loop_over_the_tokens(device, lengths, block_size, padding):
    kv_lens, q_lens = [old + new for old, new in lengths], [new for _, new in lengths]
    blocks = [[1000 * i + 7 * j for j in range(-(-keys // block_size))] for i, keys in enumerate(kv_lens)]
    tokens = [(i, position) for i, (old, new) in enumerate(lengths) for position in range(old, old + new)]
    slots = [blocks[i][position // block_size] * block_size + position % block_size for i, position in tokens]

    batch = PagedBatch.from_lists(blocks, kv_lens, q_lens, device=device)

    assert (batch.max_q_len, batch.max_kv_len) == (max(q_lens, default=0), max(kv_lens, default=0))
    assert located(batch, len(tokens) + padding, block_size) == [
        [position for _, position in tokens] + [0] * padding,
        slots + [-1] * padding,
    ]


def test_without_q_lens_each_sequence_decodes_and_one_without_keys_is_padding(device):
    batch = PagedBatch.from_lists([[3, 1], [], [2]], [5, 0, 4], device=device)
    assert (batch.cu_seqlens_q, batch.max_q_len, batch.max_kv_len) == (None, 1, 5)
    assert located(batch, 4, 4) == [[4, 0, 3, 0], [4, -1, 11, -1]]


def test_the_tensors_are_aligned_parts_of_one_transfer(device):
    batch = PagedBatch.from_lists([[3, 1, 4], [2], [9]], [5, 1, 1], [2, 1, 1], device=device)
    tensors = batch.block_table, batch.kv_lens, batch.cu_seqlens_q
    assert len({each.untyped_storage().data_ptr() for each in tensors}) == 1
    assert [(each.data_ptr() % 16, each.dtype, each.device.type) for each in tensors] == [
        (0, torch.int32, device.type)
    ] * 3


def test_tuples_ranges_and_arrays_serve_as_lists():
    batch = PagedBatch.from_lists((range(2, 4), numpy.array([7])), torch.tensor([5, 1]), numpy.array([2, 1]))
    assert located(batch, 3, 4) == [[3, 4, 0], [11, 12, 28]]


def test_a_slot_past_32_bits_does_not_wrap(device):
    assert located(PagedBatch.from_lists([[2**30]], [3], device=device), 1, 16) == [[2], [2**34 + 2]]


def test_what_is_written_at_the_slots_is_what_attention_sees(device):
    query, key, value = torch.randn(3, 7, 1, 64, device=device)
    caches = torch.full((2, 4, 4, 1, 64), torch.nan, device=device)
    batch = PagedBatch.from_lists([[3, 0], [1]], [5, 2], [5, 2], device=device)
    opreg.kv_cache_write(key, value, *caches, batch.locate(7, 4)[1])
    expected = [opreg.attention(query[own], key[own], value[own], causal=True) for own in (slice(5), slice(5, 7))]
    torch.testing.assert_close(opreg.paged_attention(query, *caches, batch), torch.cat(expected))


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (([[0]], [1, 1]), "block_ids is of length 1, but must be of length 2"),
        (([[0]], [1], [1, 1]), "q_lens is of length 2"),
        (([[0]], [-1]), r"kv_lens is \[-1\]"),
        (([[0]], [1.0]), "must be a list of ints"),
        (([[2**31]], [1]), r"block_ids\[0\]"),
        (([0], [1]), r"block_ids\[0\] is 0"),
        ((None, [1]), "a list of lists"),
        (([[0]], {1: 4}), r"kv_lens is \{1: 4\}"),
        (([{0, 9}], [1]), r"block_ids\[0\]"),
    ],
)
def test_bad_lists_are_refused(arguments, complaint):
    with pytest.raises(InvalidInputError, match=f"^PagedBatch.from_lists: .*{complaint}"):
        PagedBatch.from_lists(*arguments)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ((3, 4), "num_tokens is 3, but must be at least the batch's 4 new tokens"),
        ((4, 0), "block_size is 0"),
        ((4.0, 4), "num_tokens is 4.0"),
        ((4, 2), "sequence 0 has no block for position 5, in blocks of 2"),
        ((4, 3), "sequence 1 has no block for position 3"),
    ],
)
def test_a_token_that_cannot_be_located_is_refused(arguments, complaint):
    with pytest.raises(InvalidInputError, match=f"^PagedBatch.locate: {complaint}"):
        PagedBatch.from_lists([[7, 2], [5]], [6, 4], [1, 3]).locate(*arguments)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kv_lens", "bounds", "tokens"),
    [([9], None, 1), ([-1], None, 1), ([4], None, 0), ([2], [0, 3], 3), ([4], [0, 3], 2), ([4], [2, 3], 3)],
)
def test_a_gpu_reports_such_a_token_later(kv_lens, bounds, tokens):
    PagedBatch(*(each and torch.tensor(each, device="cuda") for each in ([[0]], kv_lens, bounds))).locate(tokens, 4)
    with pytest.raises(InvalidInputError, match=r"^locate_tokens: "):
        opreg.check_writes()


def test_many_queries_may_attend_to_few_keys():
    query, (keys, values) = torch.randn(6, 2, 8), torch.randn(2, 1, 4, 1, 8)
    out = opreg.paged_attention(query, keys, values, PagedBatch.from_lists([[0]], [3], [6]), causal=False)
    torch.testing.assert_close(out, opreg.attention(query, keys[0, :3], values[0, :3]))


@pytest.mark.parametrize("member", ["block_table", "kv_lens", "cu_seqlens_q"])
def test_plans_last_until_a_tensor_changes_even_unseen_by_torch(member, device):
    batch = PagedBatch.from_lists([[7, 2], [5]], [6, 3], [1, 3], device=device)
    batch.plans["mine",] = 1
    assert batch.plans == {("mine",): 1}
    getattr(batch, member).data[-1] -= 1
    assert batch.plans == {}


@pytest.mark.parametrize(("backend", "device"), targets("paged_attention", interpreter=True))
def test_a_batch_that_changed_in_place_gives_what_a_new_one_gives(backend, device):
    query, caches = torch.randn(4, 2, 64, device=device).half(), torch.randn(2, 9, 16, 1, 64, device=device).half()
    with torch.inference_mode(), only(backend):
        batch = PagedBatch.from_lists([[7, 2, 1], [5, 0, 3]], [6, 3], [1, 3], device=device)
        opreg.paged_attention(query, *caches, batch)
        new = PagedBatch.from_lists([[4, 6, 8], [2, 3, 1]], [40, 20], [4, 0], device=device)
        for name in ("block_table", "kv_lens", "cu_seqlens_q"):
            getattr(batch, name).copy_(getattr(new, name))
            expected = opreg_reference.paged_attention(query, *caches, batch)
            torch.testing.assert_close(opreg.paged_attention(query, *caches, batch), expected, rtol=0, atol=4e-3)


@pytest.mark.parametrize(
    ("kv_lens", "bounds", "complaint"),
    [
        ([4], [2, 3], "cu_seqlens_q must rise from 0"),
        ([-1], None, r"kv_lens\[0\] is -1"),
        ([2], [0, 3], r"kv_lens\[0\] is 2, but must be 0, or at least its 3 new tokens"),
        (None, None, "kv_lens is None .*, but must be of type Tensor"),
    ],
)
def test_lengths_that_contradict_each_other_are_refused(kv_lens, bounds, complaint):
    tensors = (each and torch.tensor(each) for each in ([[0]], kv_lens, bounds))
    with pytest.raises(InvalidInputError, match=f"^PagedBatch.locate: {complaint}"):
        PagedBatch(*tensors).locate(3, 4)


@pytest.mark.parametrize("tracer", ["compile", "make_fx"])
def test_a_traced_locate_follows_new_contents_and_refuses_a_token_without_a_block(tracer, device):
    def locate(table, lengths, bounds, rows):
        return PagedBatch(table, lengths, bounds).locate(rows.shape[0], 4)

    def tensors(rows, *lists):
        batch = PagedBatch.from_lists(*lists, device=device)
        return batch.block_table.clone(), batch.kv_lens.clone(), batch.cu_seqlens_q.clone(), torch.empty(rows)

    first = tensors(5, [[7, 2], [5], [1]], [6, 3, 1], [1, 3, 1])
    compiled = torch.compile(locate, fullgraph=True, dynamic=True, backend="aot_eager")
    traced = compiled if tracer == "compile" else make_fx(locate)(*first)
    traced(*first)
    with torch.compiler.set_stance("fail_on_recompile"):
        found = traced(*tensors(5, [[1, 0], [3], [6]], [8, 4, 0], [2, 2, 0]))
        with pytest.raises(InvalidInputError, match=r"^locate_tokens: "):
            traced(*tensors(5, [[1, 0], [3], [6]], [9, 5, 0], [2, 2, 0]))
            opreg.check_writes()
    assert [each.tolist() for each in found] == [[6, 7, 2, 3, 0], [2, 3, 14, 15, -1]]


@pytest.mark.gpu
def test_neither_synchronises():
    PagedBatch.from_lists([[0]], [1], device="cuda").locate(1, 4)
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = PagedBatch.from_lists([[7, 2], [5]], [6, 3], [1, 3], device="cuda").locate(4, 4)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert found[1].tolist() == [9, 20, 21, 22]
