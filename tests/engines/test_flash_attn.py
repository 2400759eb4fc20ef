"""`opreg.flash_attn` against the formulas that FlashAttention 2.8.3 documents, written out in float64."""

import inspect
from itertools import accumulate

import numpy
import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from opreg import InvalidInputError, PagedBatch, flash_attn, registry
from opreg.flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache

HEADS, KV_HEADS, SIZE = 4, 2, 64
CLOSE = {"rtol": 1e-3, "atol": 1e-3}
OPTIONS = {
    "plain": {},
    "causal": {"causal": True},
    "scale and cap": {"softmax_scale": 0.7, "softcap": 2.0},
    "a negative cap": {"softcap": -1.0},
    "a causal window": {"causal": True, "window_size": (2, -1)},
    "causal overrules the right side": {"causal": True, "window_size": (2, 3)},
    "a window that ends at the query": {"window_size": (2, 0)},
    "only the query's own key": {"window_size": (0, 0)},
    "both sides": {"window_size": [2, 1]},
    "only a left side": {"window_size": (1, -1)},
    "only a right side": {"window_size": (-1, 2)},
    "slopes": {"alibi_slopes": (HEADS,)},
    "slopes for each sequence": {"alibi_slopes": (3, HEADS), "causal": True},
    "slopes for each sequence in a window": {"alibi_slopes": (3, HEADS), "window_size": (1, 1)},
}


@pytest.fixture(params=OPTIONS)
def options(request, device):
    chosen = dict(OPTIONS[request.param])
    if "alibi_slopes" in chosen:
        chosen["alibi_slopes"] = torch.rand(chosen["alibi_slopes"], device=device)
    return chosen


def formula(q, k, v, sequence, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None):
    """One sequence's output [Tq, H, D] and lse [H, Tq]."""
    k, v = (x.double().repeat_interleave(HEADS // x.shape[1], dim=1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.double(), k) * (softmax_scale or SIZE**-0.5)
    if softcap > 0:
        scores = softcap * (scores / softcap).tanh()
    i, j = (torch.arange(len(x), device=q.device) for x in (q, k))
    ahead = j - (i[:, None] + len(k) - len(q))
    if alibi_slopes is not None:
        scores = scores - alibi_slopes.expand(3, HEADS)[sequence, :, None, None] * ahead.abs()
    left, right = (torch.inf if side < 0 else side for side in window_size)
    weights = scores.exp() * ((ahead >= -left) & (ahead <= (0 if causal else right)))
    total = weights.sum(dim=-1)
    out = torch.einsum("hqk,khd->qhd", weights / total.where(total > 0, 1)[..., None], v)
    return out.float(), total.log().where(total > 0, torch.inf).float()


def random(*lead, heads=KV_HEADS, device="cpu"):
    return torch.randn(*lead, heads, SIZE, device=device)


def bounds(lengths, device="cpu"):
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)


def with_gradients(out, *inputs):
    return out, torch.autograd.grad(out.sin().sum(), inputs)


def rotated(x, positions, cos, sin, interleaved):
    """x is [T, H, D]. Each pair of elements is a complex number."""
    half = cos.shape[1]
    parts = (slice(0, 2 * half, 2), slice(1, 2 * half, 2)) if interleaved else (slice(half), slice(half, 2 * half))
    turned = torch.complex(x[..., parts[0]], x[..., parts[1]]) * torch.complex(cos, sin)[positions, None]
    x = x.clone()
    x[..., parts[0]], x[..., parts[1]] = turned.real, turned.imag
    return x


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


def angles(device="cpu"):
    turns = torch.rand(12, 16, device=device) * 6
    return {"rotary_cos": turns.cos(), "rotary_sin": turns.sin()}


@pytest.mark.parametrize("cache", CACHES)
def test_a_step_on_a_cache_follows_the_formula(cache, options, device):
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
def test_every_function_compiles_whole(mask):
    options = OPTIONS[mask] | ({"alibi_slopes": torch.rand(3, HEADS)} if "slopes" in mask else {})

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
    for cache in ("left padding of one length", "blocks"):
        compiled = torch.compile(flash_attn_with_kvcache, fullgraph=True, backend="aot_eager")
        assert_step_follows_formula(step(cache, 2, 2) | angles(), options, compiled)


@pytest.mark.parametrize("cache", CACHES)
def test_no_tensor_is_read_on_the_host(cache):
    """Tensors on the meta device have no values to read."""
    options = {"window_size": (2, 1), "alibi_slopes": torch.empty(3, HEADS, device="meta")}
    given = step(cache, 2, 2, "meta") | angles("meta")
    assert flash_attn_with_kvcache(**given, **options).shape == given["q"].shape
    q, ends = given["q"].flatten(0, 1), bounds([2] * 3, "meta")
    assert flash_attn_varlen_func(q, q, q, ends, ends, ends.max(), ends.max(), **options).shape == q.shape
    blocks, table = given["q"].requires_grad_(), ends[1:, None]
    out = flash_attn_varlen_func(q, blocks, blocks, ends, ends, 2, 2, **options, block_table=table)
    assert torch.autograd.grad(out.sum(), blocks)[0].shape == blocks.shape


class Work(TorchDispatchMode):
    """Lists the operators of a call, apart from views and allocations."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if not function.is_view and "empty" not in function.name():
            self.names.append(function.name())
        return function(*args, **kwargs or {})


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


def test_slopes_that_are_a_parameter_get_no_gradient():
    x, slopes = random(1, 3, heads=HEADS).requires_grad_(), torch.nn.Parameter(torch.rand(HEADS))
    (out := flash_attn_func(x, x, x, alibi_slopes=slopes)).sum().backward()
    assert_close(out[0], formula(x[0], x[0], x[0], 0, alibi_slopes=slopes)[0], **CLOSE)
    assert slopes.grad is None


def test_the_query_is_rotated_even_without_new_tokens():
    given = step("lengths", 2, 0) | {"k": random(3, 0), "v": random(3, 0)} | angles()
    assert_step_follows_formula(given, {})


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
