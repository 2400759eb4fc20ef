"""`key_range`, `tree_mask`, `alibi_slopes` and `batch_invariant`, beyond the parity matrix."""

import random
from functools import partial
from itertools import pairwise

import numpy
import pytest
import torch

import invariance
import opreg
import opreg_reference
from opreg import Inputs, InvalidInputError, PagedBatch, registry
from opreg.ops.attention.cases import dense, paged
from support import case_arguments, only, targets

taking = partial(targets, "paged_attention", interpreter=True)


@pytest.mark.parametrize(("backend", "device"), taking(option="tree_mask"))
def test_random_ragged_batches_with_random_masks(backend, device):
    draw, inputs = random.Random(0), Inputs(device, torch.float16)
    for _ in range(4 if (backend, device) == ("triton", "cpu") else 24):
        q_lens = draw.choices([0, 1, 2, 7, 70], k=draw.randint(1, 4))
        kv_lens = [draw.randint(0, 400) for _ in q_lens]
        scoring = draw.choice([{"causal": False}, {}, {"window": draw.randint(1, 200)}])
        arguments = paged.call(inputs, kv_lens, q_lens, padding=draw.randint(0, 2), return_lse=True, **scoring)
        tokens = len(arguments["query"])
        masks = {
            "key_range": inputs.integers(450, tokens, 2).sort().values - 25,
            "tree_mask": inputs.integers(2, tokens, 70).bool(),
            "alibi_slopes": dense.slopes(inputs, 4),
        }
        if backend == "cuda":
            del masks["alibi_slopes"]
        chosen = {name: masks[name] for name in draw.choice([["key_range"], ["tree_mask"], list(masks)])}
        assert registry.get("paged_attention", backend=backend).check(**arguments | chosen) < 0.01


@pytest.mark.parametrize(("window", "has_alibi"), [(1, False), (3, False), (30, False), (None, True), (4, True)])
@pytest.mark.parametrize(("backend", "device"), [("reference", "cpu"), *taking(option="tree_mask")])
def test_a_draft_in_a_tree_gets_what_its_chain_alone_gets(backend, device, window, has_alibi):
    draw, inputs, earlier, drafts = random.Random(0), Inputs(device, torch.float16), 120, 40
    chains = [[0]]
    for token in range(1, drafts):
        chains.append([*draw.choice(chains[-6:]), token])
    tree = torch.tensor([[token in chain for token in range(drafts)] for chain in chains], device=device)
    query, (keys, values) = inputs.normal(drafts, 4, 128), inputs.normal(2, earlier + drafts, 2, 128)
    options = {"causal": True, "window": window, "alibi_slopes": dense.slopes(inputs, 4) if has_alibi else None}
    batch = PagedBatch.from_lists([range(10)], [earlier + drafts], [drafts], device=device)
    caches = keys.view(10, 16, 2, 128), values.view(10, 16, 2, 128)
    operator = registry.get("paged_attention", backend=backend)
    if backend == "cuda" and has_alibi:
        pytest.skip("has no ALiBi")

    found = operator(query, *caches, batch, tree_mask=tree, **options)
    for token, chain in enumerate(chains):
        own = [*range(earlier), *(earlier + each for each in chain)]
        alone = opreg_reference.attention(query[token], keys[own], values[own], **options)
        torch.testing.assert_close(found[token], alone, rtol=0, atol=4e-3)


@pytest.mark.parametrize("options", [{"window": 5}, {"causal": False}], ids=str)
def test_a_tree_mask_that_hides_nothing_changes_nothing(options):
    inputs = Inputs("cpu", torch.float32)
    arguments = paged.call(inputs, (30, 4), (9, 7), alibi_slopes=dense.slopes(inputs, 4), **options)
    masked = opreg_reference.paged_attention(**arguments, tree_mask=torch.ones(16, 9, dtype=torch.bool))
    assert torch.equal(masked, opreg_reference.paged_attention(**arguments))


def test_a_key_range_in_a_tree_counts_keys_and_not_depth():
    values = torch.tensor([1.0, 2, 4, 8]).view(1, 4, 1, 1)  # one earlier key, a root, and its two children
    tree, ranges = torch.tensor([[1, 0, 0], [1, 1, 0], [1, 0, 1]]).bool(), torch.tensor([[0, 4], [2, 4], [3, 4]])
    batch, options = PagedBatch.from_lists([[0]], [4], [3]), {"tree_mask": tree, "key_range": ranges, "window": 2}
    out = opreg_reference.paged_attention(torch.zeros(3, 1, 1), values, values, batch, **options)
    assert out.flatten().tolist() == [1.5, 4, 8]


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize(("backend", "device"), taking(option="batch_invariant"))
def test_an_invariant_sequence_has_the_same_bits_alone_elsewhere_and_with_other_hints(backend, device, dtype):
    kv_lens, q_lens = (9000 if device == "cuda" else 300, 40, 200), (1, 40, 3)
    arguments = paged.call(Inputs(device, dtype), kv_lens, q_lens, batch_invariant=True, return_lse=True)
    batch, blocks = arguments["batch"], len(arguments["key_cache"])
    moved = {name: arguments[name].flip(0) for name in ("key_cache", "value_cache")}
    with only(backend):
        together = opreg.paged_attention(**arguments)
        for i, (start, stop) in enumerate(pairwise(batch.cu_seqlens_q.tolist())):
            bounds = None if stop - start == 1 else batch.cu_seqlens_q[i : i + 2] - start
            own = PagedBatch(blocks - 1 - batch.block_table[i, None], batch.kv_lens[i, None], bounds, max_kv_len=1)
            alone = opreg.paged_attention(**arguments | moved | {"query": arguments["query"][start:stop], "batch": own})
            torch.testing.assert_close(alone, tuple(x[start:stop] for x in together), rtol=0, atol=0)


@pytest.mark.parametrize("options", invariance.OPTIONS)
@pytest.mark.parametrize(("dtype", "block_size"), [(torch.float16, 16), (torch.bfloat16, 5), (torch.float32, 16)])
@pytest.mark.parametrize(("backend", "device"), taking(option="batch_invariant"))
def test_an_invariant_token_has_the_same_bits_decoded_chunked_and_prefilled(
    backend, device, dtype, block_size, options, monkeypatch
):
    if backend == "torch" or (backend, dtype) == ("cuda", torch.float32):
        pytest.skip("torch's products depend on their shapes, and cuda has no float32 attention")
    length = 4500
    if (backend, device) == ("triton", "cpu"):  # the interpreter's BLAS sums a row by its place in the tile
        length = 300
        monkeypatch.setattr("numpy.matmul", partial(numpy.einsum, "ik,kj->ij"))
    with only(backend):
        invariance.assert_same_bits(
            lambda arguments, op: registry.get(op)(**arguments),
            device,
            dtype,
            length,
            block_size=block_size,
            **invariance.OPTIONS[options],
        )


@pytest.mark.parametrize(
    ("name", "change", "complaint"),
    [
        ("key_range", torch.Tensor.float, "must be int32 or int64"),
        ("key_range", lambda x: x[1:], r"must be of shape \[20, 2\]"),
        ("tree_mask", torch.Tensor.int, "must be bool"),
        ("tree_mask", lambda x: x[1:], r"must be of shape \[20, M\]"),
        ("tree_mask", lambda x: x[:, :6], "has 6 columns, but a sequence has 7 queries"),
        ("alibi_slopes", torch.Tensor.half, "must be float32"),
        ("alibi_slopes", lambda x: x[None], r"must be of shape \[4\]"),
    ],
)
def test_a_bad_mask_is_refused_by_name(name, change, complaint):
    arguments = case_arguments("paged_attention", "every mask")
    with pytest.raises(InvalidInputError, match=f"{name} .*{complaint}"):
        opreg.paged_attention(**arguments | {name: change(arguments[name])})


def test_a_graph_that_was_recorded_before_these_options_still_runs():
    query, key, value = torch.randn(3, 5, 2, 8)
    released = (None, query, key, value, None, True, None, None, None, None, None, None, None, False)
    assert torch.equal(torch.ops.opreg.attention(*released)[0], opreg.attention(query, key, value, causal=True))
