"""`opreg.flash_attn.flash_attn_with_kvcache` against FlashAttention's formulas."""

import numpy
import pytest
import torch
from torch.testing import assert_close

from engines.flash_formula import (
    CLOSE,
    HEADS,
    OPTIONS,
    Work,
    angles,
    formula,
    options_named,
    random,
    rotated,
)
from opreg import InvalidInputError, PagedBatch, registry
from opreg.flash_attn import flash_attn_with_kvcache

CACHES = {  # the caches' first two sizes, and what says where a sequence's keys are
    "one length": ((4, 12), {"cache_seqlens": 5}),
    "lengths": ((4, 12), {"cache_seqlens": [5, 0, 9]}),
    "chosen rows": ((5, 12), {"cache_seqlens": [5, 0, 9], "cache_batch_idx": [4, 0, 2]}),
    "chosen rows of one length": ((5, 12), {"cache_seqlens": 6, "cache_batch_idx": [4, 0, 2]}),
    "left padding": ((3, 12), {"cache_seqlens": [5, 2, 9], "cache_leftpad": [0, 2, 4]}),
    "left padding of one length": ((3, 12), {"cache_seqlens": 5, "cache_leftpad": [0, 5, 4]}),
    "blocks": ((10, 4), {"cache_seqlens": [5, 0, 9], "block_table": [[7, 1, 4], [0, 9, 3], [2, 8, 5]]}),
}


def step(cache, queries, new, device="cpu"):
    """The arguments of a call that appends `new` tokens."""
    shape, where = CACHES[cache]
    where = {name: x if isinstance(x, int) else torch.tensor(x, device=device).int() for name, x in where.items()}
    tokens = dict(zip("kv", random(2, 3, new, device=device), strict=True)) if new else {}
    caches = dict(zip(("k_cache", "v_cache"), random(2, *shape, device=device), strict=True))
    return {"q": random(3, queries, heads=HEADS, device=device)} | caches | tokens | where


def by_formula(given, options):
    """The output, the lse and both caches after a step."""
    caches, results = torch.stack([given["k_cache"], given["v_cache"]]), []
    for i, q in enumerate(given["q"]):
        blocks = given["block_table"][i] if "block_table" in given else [int(given.get("cache_batch_idx", range(3))[i])]
        own = caches[:, blocks].flatten(1, 2)
        end = int(torch.as_tensor(given.get("cache_seqlens", own.shape[1])).expand(3)[i])
        if "k" in given:
            k, v = given["k"][i], given["v"][i]
            if "rotary_cos" in given:
                angles = given["rotary_cos"], given["rotary_sin"], given.get("rotary_interleaved", True)
                advances = options.get("causal") or "window_size" in options
                q = rotated(q, [end + (t if advances else 0) for t in range(len(q))], *angles)
                k = rotated(k, list(range(end, end + len(k))), *angles)
            own[:, end : end + len(k)] = torch.stack([k, v])
            caches[:, blocks] = own.unflatten(1, (len(blocks), -1))
            end += len(k)
        results.append(formula(q, *own[:, given.get("cache_leftpad", [0] * 3)[i] : end], i, **options))
    return *map(torch.stack, zip(*results, strict=True)), *caches


def assert_step_follows_formula(given, options, function=flash_attn_with_kvcache):
    expected = by_formula(given, options)
    out, lse = function(**given, **options, return_softmax_lse=True)
    assert_close((out, lse, given["k_cache"], given["v_cache"]), expected, **CLOSE)
    assert lse.is_contiguous()
    assert_close(function(**given, **options), expected[0], **CLOSE)


@pytest.mark.parametrize("mask", OPTIONS)
@pytest.mark.parametrize("cache", CACHES)
def test_a_step_on_a_cache_follows_the_formula(cache, mask, device):
    options = options_named(mask, device)
    for queries, new in [(1, 0), (1, 1), (3, 0), (3, 3), (2, 3)]:
        assert_step_follows_formula(step(cache, queries, new, device), options)


@pytest.mark.parametrize("cache", ["lengths", "chosen rows", "left padding", "blocks"])
def test_without_lengths_the_whole_cache_is_seen(cache, device):
    given = step(cache, 2, 0, device)
    del given["cache_seqlens"]
    assert_step_follows_formula(given, {"causal": True})


@pytest.mark.parametrize("pairing", [{}, {"rotary_interleaved": False}], ids=["interleaved", "halves"])
@pytest.mark.parametrize("mask", ["plain", "causal", "both sides"])
@pytest.mark.parametrize("cache", ["one length", "left padding", "blocks"])
def test_new_tokens_are_rotated_at_their_place_in_the_cache(cache, mask, pairing, device):
    for queries, new in [(1, 1), (3, 3), (2, 3), (3, 1)]:
        given = step(cache, queries, new, device) | angles(device) | pairing
        q = given["q"].clone()
        assert_step_follows_formula(given, OPTIONS[mask])
        assert torch.equal(given["q"], q)


def test_a_step_takes_tensors_that_require_a_gradient_and_gives_none():
    given = step("lengths", 1, 1) | angles()
    expected = by_formula(given, {})[0]
    out = flash_attn_with_kvcache(**given | {name: given[name].clone().requires_grad_() for name in "qkv"})
    assert_close(out, expected, **CLOSE)
    assert not out.requires_grad


def test_one_split_makes_a_result_independent_of_the_batch(device):
    q, caches = random(3, 1, heads=HEADS, device=device), random(2, 3, 2048, device=device)
    lengths = torch.tensor([2000, 900, 3], device=device)
    together = flash_attn_with_kvcache(q, *caches, cache_seqlens=lengths, num_splits=1)
    assert torch.equal(flash_attn_with_kvcache(q[:1], *caches, cache_seqlens=lengths[:1], num_splits=1), together[:1])


@pytest.mark.parametrize("mask", ["causal", "slopes for each sequence in a window"])
def test_a_step_compiles_whole(mask):
    torch.compiler.reset()
    compiled = torch.compile(flash_attn_with_kvcache, fullgraph=True, backend="aot_eager")
    for cache in ("left padding of one length", "blocks"):
        assert_step_follows_formula(step(cache, 2, 2) | angles(), options_named(mask), compiled)


@pytest.mark.parametrize("cache", CACHES)
def test_no_tensor_is_read_on_the_host(cache):
    """Tensors on the meta device have no values to read."""
    options = {"window_size": (2, 1), "alibi_slopes": torch.empty(3, HEADS, device="meta")}
    given = step(cache, 2, 2, "meta") | angles("meta")
    assert flash_attn_with_kvcache(**given, **options).shape == given["q"].shape


@pytest.mark.parametrize("rotation", [{}, angles()], ids=["plain", "rotating"])
@pytest.mark.parametrize("cache", ["lengths", "blocks"])
def test_a_decode_step_appends_with_one_operator(cache, rotation):
    given = step(cache, 1, 1) | rotation
    with Work() as work:
        flash_attn_with_kvcache(**given, causal=True)
    assert work.names == ["opreg::kv_cache_append", "opreg::paged_attention"]


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["cuda", "triton"])
def test_appending_and_locating_are_one_launch_each(backend):
    given = step("blocks", 1, 1, "cuda") | angles("cuda")
    batch = PagedBatch(given["block_table"], given["cache_seqlens"])
    attending = {name: given[name] for name in ("q", "k_cache", "v_cache", "cache_seqlens", "block_table")}

    def count_launches(call):
        call()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            call()
            torch.cuda.synchronize()
        return sum(event.device_type == torch.autograd.DeviceType.CUDA for event in profile.events())

    with registry.use(prefer=[backend]):
        without = count_launches(lambda: flash_attn_with_kvcache(**attending))
        assert count_launches(lambda: flash_attn_with_kvcache(**given)) == without + 1
        assert count_launches(lambda: batch.locate(3, 4)) == 1


def test_a_strict_config_may_name_a_backend_that_cannot_locate():
    with registry.use(prefer=["cpp"], strict=True):
        assert PagedBatch.from_lists([[3]], [2]).locate(1, 4)[1].tolist() == [13]


def test_caches_that_are_views_of_one_tensor_are_appended_to_when_compiled():
    given = step("blocks", 2, 2) | angles()
    expected = by_formula(given, {"causal": True})
    pool = torch.stack([given.pop("k_cache"), given.pop("v_cache")], dim=1)
    torch.compiler.reset()
    compiled = torch.compile(
        lambda pool: flash_attn_with_kvcache(k_cache=pool[:, 0], v_cache=pool[:, 1], **given, causal=True),
        fullgraph=True,
    )
    assert_close((compiled(pool), *pool.unbind(1)), (expected[0], *expected[2:]), **CLOSE)


@pytest.mark.gpu
@pytest.mark.parametrize("cache", ["chosen rows", "left padding", "blocks"])
def test_a_step_replays_in_a_cuda_graph_after_its_lengths_have_changed(cache):
    given = step(cache, 1, 1, "cuda") | angles("cuda")
    with registry.use(graph_safe=True):
        flash_attn_with_kvcache(**given)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = flash_attn_with_kvcache(**given)
    given["cache_seqlens"] += 2
    expected = by_formula(given, {})[0]
    graph.replay()
    assert_close(out, expected, **CLOSE)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"cache_seqlens": torch.tensor([0, 11, 0])}, "holds 12, but .* room for 12 keys"),
        ({"cache_seqlens": torch.tensor([0, -1, 0])}, "holds -1"),
        ({"cache_seqlens": 11}, "room for 12 keys"),
        ({"cache_seqlens": torch.tensor([1])}, r"cache_seqlens is of shape \[1\]"),
        ({"cache_seqlens": None}, "k, v and cache_seqlens must all be given"),
        ({"v": None}, "k, v and cache_seqlens must all be given"),
        ({"k": None, "v": None} | angles(), "rotary_cos needs all three"),
        ({"rotary_cos": torch.ones(12, 8)}, "rotary_cos and rotary_sin must both"),
        ({"rotary_cos": torch.ones(10, 8), "rotary_sin": torch.ones(10, 8)}, "rotary_cos has 10 rows"),
        ({"q": random(3, 2, heads=3)}, "a multiple of 2"),
        ({"q": random(3, 2).half()}, "q is torch.float16"),
        ({"q": random(3)}, r"q is of shape \[3, 2, 64\]"),
        ({"k": random(2, 3), "v": random(2, 3)}, "k and v are of shapes"),
        ({"alibi_slopes": torch.ones(2, HEADS)}, "alibi_slopes must be"),
        ({"cache_leftpad": torch.zeros(2).int()}, "cache_leftpad is of shape"),
        ({"cache_leftpad": torch.zeros(3)}, "cache_leftpad is torch.float32"),
        ({"cache_seqlens": torch.zeros(3).short()}, "cache_seqlens is torch.int16"),
        ({"cache_seqlens": [1, 2, 3]}, "cache_seqlens is a list"),
        ({"cache_batch_idx": torch.tensor([0, -1, 2])}, "block_table or cache_batch_idx holds -1"),
        ({"block_table": torch.zeros(3, 0).int()}, "one row for each of the 3 sequences"),
        ({"rotary_sin": torch.ones(12, 8)}, "rotary_cos and rotary_sin must both"),
        ({"softmax_scale": torch.nan}, "softmax_scale=nan"),
        ({"softcap": torch.inf}, "softcap=inf"),
        ({"softcap": torch.nan}, "softcap=nan"),
        ({"softcap": None}, "softcap=None"),
        ({"window_size": 4}, "window_size=4"),
        ({"window_size": (1.5, 0)}, "two ints"),
        ({"cache_batch_idx": torch.tensor([1])}, "one row for each of the 3 sequences"),
        ({"cache_batch_idx": torch.arange(3), "block_table": torch.arange(3)[:, None]}, "cannot be given with"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_bad_step_is_refused_before_anything_is_written(change, cause):
    given = step("lengths", 2, 2) | change
    before = given["k_cache"].clone(), given["v_cache"].clone()
    with pytest.raises(InvalidInputError, match=cause):
        flash_attn_with_kvcache(**given)
    assert_close((given["k_cache"], given["v_cache"]), before, rtol=0, atol=0)


def test_numpys_numbers_and_slopes_that_are_a_parameter_are_taken():
    given, slopes = step("lengths", 2, 2) | {"cache_seqlens": 3}, torch.rand(HEADS)
    expected = flash_attn_with_kvcache(**given, softmax_scale=0.5, window_size=(2, 0), softcap=4.0, alibi_slopes=slopes)
    actual = flash_attn_with_kvcache(
        **given | {"cache_seqlens": numpy.int64(3)},
        softmax_scale=numpy.float32(0.5),
        window_size=numpy.array([2, 0]),
        softcap=numpy.float32(4),
        alibi_slopes=torch.nn.Parameter(slopes),
    )
    assert torch.equal(actual, expected)


def test_the_query_is_rotated_even_without_new_tokens():
    given = step("lengths", 2, 0) | {"k": random(3, 0), "v": random(3, 0)} | angles()
    assert_step_follows_formula(given, {})
