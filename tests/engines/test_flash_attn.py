"""`opreg.flash_attn`'s functions that write to no cache, against FlashAttention's formulas."""

import inspect

import pytest
import torch
from torch.testing import assert_close

from engines.flash_formula import (
    CLOSE,
    HEADS,
    OPTIONS,
    bounds,
    formula,
    options_named,
    random,
    with_gradients,
)
from opreg import InvalidInputError, flash_attn
from opreg.flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache


@pytest.fixture(params=OPTIONS)
def options(request, device):
    return options_named(request.param, device)


SHARED = (
    "dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None, "
    "deterministic=False, return_attn_probs=False"
)
LENGTHS = "cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k"
SIGNATURES = {
    "flash_attn_func": f"q, k, v, {SHARED}",
    "flash_attn_kvpacked_func": f"q, kv, {SHARED}",
    "flash_attn_qkvpacked_func": f"qkv, {SHARED}",
    "flash_attn_varlen_func": f"q, k, v, {LENGTHS}, {SHARED}, block_table=None",
    "flash_attn_varlen_kvpacked_func": f"q, kv, {LENGTHS}, {SHARED}",
    "flash_attn_varlen_qkvpacked_func": f"qkv, cu_seqlens, max_seqlen, {SHARED}",
    "flash_attn_with_kvcache": (
        "q, k_cache, v_cache, k=None, v=None, rotary_cos=None, rotary_sin=None, cache_seqlens=None, "
        "cache_batch_idx=None, cache_leftpad=None, block_table=None, softmax_scale=None, causal=False, "
        "window_size=(-1, -1), softcap=0.0, rotary_interleaved=True, alibi_slopes=None, num_splits=0, "
        "return_softmax_lse=False"
    ),
}


@pytest.mark.parametrize("name", flash_attn.__all__)
def test_arguments_and_defaults_are_flash_attns(name):
    parameters = inspect.signature(getattr(flash_attn, name)).parameters.values()
    assert ", ".join(str(each.replace(annotation=each.empty)) for each in parameters) == SIGNATURES[name]


@pytest.mark.parametrize(("queries", "keys"), [(7, 7), (2, 9), (9, 4), (1, 6)])
def test_a_batch_and_its_gradients_follow_the_formula(queries, keys, options, device):
    q, kv = random(3, queries, heads=HEADS, device=device), random(3, keys, 2, device=device)
    q.requires_grad = kv.requires_grad = True
    expected = torch.stack([formula(q[i], *kv[i].unbind(1), i, **options)[0] for i in range(3)])
    actual = flash_attn.flash_attn_kvpacked_func(q, kv, **options)
    assert_close(with_gradients(actual, q, kv), with_gradients(expected, q, kv), **CLOSE)


@pytest.mark.parametrize(("q_lens", "kv_lens"), [([5, 1, 6], [5, 8, 2]), ([0, 3, 2], [4, 0, 7])])
def test_packed_sequences_and_their_gradients_follow_the_formula(q_lens, kv_lens, options, device):
    q, kv = random(sum(q_lens), heads=HEADS, device=device), random(sum(kv_lens), 2, device=device)
    q.requires_grad = kv.requires_grad = True
    sequences = enumerate(zip(q.split(q_lens), kv.split(kv_lens), strict=True))
    expected = torch.cat([formula(own_q, *own_kv.unbind(1), i, **options)[0] for i, (own_q, own_kv) in sequences])
    lengths = bounds(q_lens, device), bounds(kv_lens, device), max(q_lens), torch.tensor(max(kv_lens))
    actual = flash_attn.flash_attn_varlen_kvpacked_func(q, kv, *lengths, **options)
    assert_close(with_gradients(actual, q, kv), with_gradients(expected, q, kv), **CLOSE)


@pytest.mark.parametrize(("first_query", "first_key"), [(0, 4), (3, 0), (2, 5)])
def test_bounds_may_start_above_0(first_query, first_key, options, device):
    q_lens, kv_lens = [5, 1, 6], [5, 8, 2]
    q, kv = random(first_query + 12, heads=HEADS, device=device), random(first_key + 15, 2, device=device)
    q.requires_grad = kv.requires_grad = True
    sequences = enumerate(zip(q[first_query:].split(q_lens), kv[first_key:].split(kv_lens), strict=True))
    expected = [formula(own_q, *own_kv.unbind(1), i, **options)[0] for i, (own_q, own_kv) in sequences]
    expected = torch.cat([torch.zeros_like(q[:first_query]), *expected])
    lengths = bounds(q_lens, device) + first_query, bounds(kv_lens, device) + first_key, 6, 8
    actual = flash_attn.flash_attn_varlen_kvpacked_func(q, kv, *lengths, **options)
    assert_close(with_gradients(actual, q, kv), with_gradients(expected, q, kv), **CLOSE)


def test_a_packed_qkv_follows_the_formula(options, device):
    qkv = random(3, 5, 3, heads=HEADS, device=device)
    expected = torch.stack([formula(*qkv[i].unbind(1), i, **options)[0] for i in range(3)])
    assert_close(flash_attn.flash_attn_qkvpacked_func(qkv, **options), expected, **CLOSE)
    actual = flash_attn.flash_attn_varlen_qkvpacked_func(qkv.flatten(0, 1), bounds([5] * 3, device), 5, **options)
    assert_close(actual, expected.flatten(0, 1), **CLOSE)


def test_packed_sequences_read_their_keys_through_a_block_table(options, device):
    q_lens, kv_lens = [4, 1, 2], [4, 9, 6]
    q, caches = random(8, heads=HEADS, device=device), random(2, 9, 3, device=device)  # the last query is padding
    table = torch.randperm(9, device=device).view(3, 3).int()
    expected = [
        formula(own, *caches[:, table[i]].flatten(1, 2)[:, : kv_lens[i]], i, **options)[0]
        for i, own in enumerate(q[:7].split(q_lens))
    ]
    lengths = bounds(q_lens, device), bounds(kv_lens, device), 4, 9
    actual = flash_attn_varlen_func(q, *caches, *lengths, **options, block_table=table)
    assert_close(actual, torch.cat([*expected, torch.zeros_like(q[7:])]), **CLOSE)


def test_every_function_returns_the_lse_in_flash_attns_layout(options, device):
    qkv, ends = random(3, 5, 3, heads=HEADS, device=device), bounds([5] * 3, device)
    q, kv = qkv[:, :, 0], qkv[:, :3, 1:]  # with more queries than keys, a causal row may see none
    rows, keys, lengths = q.flatten(0, 1), kv.flatten(0, 1), (ends, bounds([3] * 3, device), 5, 3)
    asked, table = options | {"return_attn_probs": True}, torch.arange(3, device=device)[:, None]
    on_three_keys = [
        flash_attn_func(q, *kv.unbind(2), **asked),
        flash_attn.flash_attn_kvpacked_func(q, kv, **asked),
        flash_attn_varlen_func(rows, *keys.unbind(1), *lengths, **asked),
        flash_attn_varlen_func(rows, *kv.unbind(2), *lengths, **asked, block_table=table),
        flash_attn.flash_attn_varlen_kvpacked_func(rows, keys, *lengths, **asked),
    ]
    on_all_keys = [
        flash_attn.flash_attn_qkvpacked_func(qkv, **asked),
        flash_attn.flash_attn_varlen_qkvpacked_func(qkv.flatten(0, 1), ends, 5, **asked),
    ]
    for results, seen in ((on_three_keys, kv), (on_all_keys, qkv[:, :, 1:])):
        outs, lses = zip(*(formula(q[i], *seen[i].unbind(1), i, **options) for i in range(3)), strict=True)
        for out, lse, probabilities in results:
            expected = (
                (torch.stack(outs), torch.stack(lses)) if out.ndim == 4 else (torch.cat(outs), torch.cat(lses, 1))
            )
            assert_close((out, lse, probabilities), (*expected, q.new_empty(0)), **CLOSE)
            assert lse.is_contiguous()


@pytest.mark.parametrize("first_query", [0, 2])
def test_a_call_with_a_block_table_has_gradients_and_may_begin_at_any_row(first_query, options, device):
    q_lens, kv_lens = [4, 1, 2], [4, 9, 6]
    q, caches = random(first_query + 7, heads=HEADS, device=device), random(2, 8, 3, device=device)
    q.requires_grad = caches.requires_grad = True
    table = torch.tensor([[5, 0, -1], [5, 7, 2], [1, 3, 99]], device=device)  # with a shared block, and unused entries
    expected = [
        formula(own, *caches[:, table[i, : -(-kv_lens[i] // 3)]].flatten(1, 2)[:, : kv_lens[i]], i, **options)[0]
        for i, own in enumerate(q[first_query:].split(q_lens))
    ]
    lengths = bounds(q_lens, device) + first_query, bounds(kv_lens, device) + 5, 4, 9
    actual = flash_attn_varlen_func(q, *caches, *lengths, **options, block_table=table)[first_query:]
    assert_close(with_gradients(actual, q, caches), with_gradients(torch.cat(expected), q, caches), **CLOSE)


@pytest.mark.parametrize("mask", ["causal", "both sides"])
def test_a_call_with_a_block_table_compiles_whole_with_the_gradient_of_its_lse(mask):
    q, caches = random(5, heads=HEADS).requires_grad_(), random(2, 2, 4)

    def attend(q):
        lengths, table = (bounds([5]), bounds([7]), 5, 7), torch.tensor([[1, 0]])
        return flash_attn_varlen_func(q, *caches, *lengths, **OPTIONS[mask], return_attn_probs=True, block_table=table)

    torch.compiler.reset()
    lse = torch.compile(attend, fullgraph=True, backend="aot_eager")(q)[1]
    expected = formula(q, *caches.flip(1).flatten(1, 2)[:, :7], 0, **OPTIONS[mask])[1]
    assert_close(with_gradients(lse, q), with_gradients(expected, q), **CLOSE)


@pytest.mark.parametrize("mask", ["causal", "slopes for each sequence in a window"])
def test_every_function_compiles_whole(mask):
    options = options_named(mask)

    def both_forms(qkv, ends):
        packed = flash_attn.flash_attn_varlen_qkvpacked_func(qkv.flatten(0, 1), ends, qkv.shape[1], **options)
        return torch.stack([flash_attn.flash_attn_qkvpacked_func(qkv, **options).flatten(0, 1), packed])

    torch.compiler.reset()
    compiled = torch.compile(both_forms, fullgraph=True, backend="aot_eager")
    for tokens in (5, 8):
        qkv = random(3, tokens, 3, heads=HEADS).requires_grad_()
        expected = torch.cat([formula(*qkv[i].unbind(1), i, **options)[0] for i in range(3)]).expand(2, -1, -1, -1)
        actual = compiled(qkv, bounds([tokens] * 3))
        assert_close(with_gradients(actual, qkv), with_gradients(expected, qkv), **CLOSE)


def test_no_tensor_is_read_on_the_host():
    """Tensors on the meta device have no values to read."""
    options = {"window_size": (2, 1), "alibi_slopes": torch.empty(3, HEADS, device="meta")}
    q, ends = random(6, heads=HEADS, device="meta"), bounds([2] * 3, "meta")
    assert flash_attn_varlen_func(q, q, q, ends, ends, ends.max(), ends.max(), **options).shape == q.shape
    blocks, table = random(3, 2, heads=HEADS, device="meta").requires_grad_(), ends[1:, None]
    out = flash_attn_varlen_func(q, blocks, blocks, ends, ends, 2, 2, **options, block_table=table)
    assert torch.autograd.grad(out.sum(), blocks)[0].shape == blocks.shape


def test_slopes_that_are_a_parameter_get_no_gradient():
    x, slopes = random(1, 3, heads=HEADS).requires_grad_(), torch.nn.Parameter(torch.rand(HEADS))
    (out := flash_attn_func(x, x, x, alibi_slopes=slopes)).sum().backward()
    assert_close(out[0], formula(x[0], x[0], x[0], 0, alibi_slopes=slopes)[0], **CLOSE)
    assert slopes.grad is None


def test_dropout_is_refused_by_name():
    x = random(1, 3)
    with pytest.raises(InvalidInputError, match="dropout_p must be"):
        flash_attn_func(x, x, x, 0.1)
    with pytest.raises(InvalidInputError, match="dropout_p must be"):
        flash_attn_varlen_func(*x.expand(3, -1, -1, -1), bounds([3]), bounds([3]), 3, 3, 0.1)


def test_a_tensor_of_another_form_is_refused():
    with pytest.raises(InvalidInputError, match=r"must be of shape \[batch, seqlen, nheads, headdim\]"):
        flash_attn_func(*random(3, 5))
    with pytest.raises(InvalidInputError, match=r"must be of shape \[batch, seqlen, 3, nheads, headdim\]"):
        flash_attn.flash_attn_qkvpacked_func(random(1, 5, 2))
    with pytest.raises(InvalidInputError, match="from 0 to 5, the cache's length"):
        flash_attn_with_kvcache(*random(3, 1, 5), cache_seqlens=6)
