"""`opreg.flash_attn_interface` against the formulas of FlashAttention-3, written out in float64."""

import inspect
from functools import partial

import pytest
import torch
from torch.testing import assert_close

import opreg
from engines.flash_formula import CLOSE, HEADS, KV_HEADS, SIZE, Work, angles, bounds, random, rotated, with_gradients
from opreg import InvalidInputError, flash_attn_interface
from opreg.flash_attn_interface import (
    flash_attn_combine,
    flash_attn_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
    get_scheduler_metadata,
)

E4M3, ROUGHLY = torch.float8_e4m3fn, {"rtol": 0.02, "atol": 0.02}
OPTIONS = {
    "plain": {},
    "causal": {"causal": True},
    "scale and cap": {"softmax_scale": 0.3, "softcap": 2.0},
    "causal chunks in a window": {"causal": True, "attention_chunk": 4, "window_size": (2, -1)},
    "chunks": {"attention_chunk": 3},
    "both sides": {"window_size": (2, 1)},
}
either_mask = pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)

DESCALES = "q_descale=None, k_descale=None, v_descale=None"
MASKS = "window_size=(-1, -1), attention_chunk=0"
DENSE = (
    f"softmax_scale=None, causal=False, qv=None, {DESCALES}, {MASKS}, softcap=0.0, num_splits=1, pack_gqa=None, "
    "deterministic=False, sm_margin=0, return_attn_probs=False"
)
SIGNATURES = {
    "flash_attn_combine": "out_partial, lse_partial, out=None, out_dtype=None",
    "flash_attn_func": f"q, k, v, {DENSE}",
    "flash_attn_qkvpacked_func": (
        f"qkv, softmax_scale=None, causal=False, {DESCALES}, {MASKS}, softcap=0.0, deterministic=False, "
        "num_heads_q=None, sm_margin=0, return_attn_probs=False"
    ),
    "flash_attn_varlen_func": (
        f"q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, seqused_q=None, seqused_k=None, {DENSE}"
    ),
    "flash_attn_with_kvcache": (
        "q, k_cache, v_cache, k=None, v=None, qv=None, rotary_cos=None, rotary_sin=None, cache_seqlens=None, "
        "cache_batch_idx=None, cache_leftpad=None, page_table=None, cu_seqlens_q=None, cu_seqlens_k_new=None, "
        f"max_seqlen_q=None, rotary_seqlens=None, {DESCALES}, softmax_scale=None, causal=False, {MASKS}, softcap=0.0, "
        "rotary_interleaved=True, scheduler_metadata=None, num_splits=0, pack_gqa=None, sm_margin=0, "
        "return_softmax_lse=False"
    ),
    "get_scheduler_metadata": (
        "batch_size, max_seqlen_q, max_seqlen_k, num_heads_q, num_heads_kv, headdim, cache_seqlens, "
        "qkv_dtype=torch.bfloat16, headdim_v=None, cu_seqlens_q=None, cu_seqlens_k_new=None, cache_leftpad=None, "
        f"page_size=None, max_seqlen_k_new=0, causal=False, {MASKS}, has_softcap=False, num_splits=0, pack_gqa=None, "
        "sm_margin=0"
    ),
}


@pytest.mark.parametrize("name", flash_attn_interface.__all__)
def test_arguments_and_defaults_are_flash_attention_3s(name):
    parameters = inspect.signature(getattr(opreg.flash_attn_interface, name)).parameters.values()
    positional = (each.replace(annotation=each.empty) for each in parameters if each.kind != each.KEYWORD_ONLY)
    assert ", ".join(map(str, positional)) == SIGNATURES[name]


def formula(q, k, v, qv=None, *, sinks=None, softmax_scale=None, softcap=0.0, **mask):
    """One sequence's output [Tq, H, Dv] and lse [H, Tq]."""
    k, v = (x.double().repeat_interleave(HEADS // x.shape[1], dim=1) for x in (k, v))
    scores, size = torch.einsum("qhd,khd->hqk", q.double(), k), q.shape[-1]
    if qv is not None:
        scores, size = scores + torch.einsum("qhd,khd->hqk", qv.double(), v), size + v.shape[-1]
    scores = scores * (softmax_scale or size**-0.5)
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    p, j = torch.arange(len(k) - len(q), len(k), device=q.device)[:, None], torch.arange(len(k), device=q.device)
    left, right = (torch.inf if side < 0 else side for side in mask.get("window_size", (-1, -1)))
    is_seen = (j >= p - left) & (j <= p + (0 if mask.get("causal") else right))
    if chunk := mask.get("attention_chunk"):
        is_seen &= j // chunk == p // chunk
    weights = scores.exp() * is_seen
    total = weights.sum(dim=-1) + (0 if sinks is None else sinks.exp()[:, None])
    out = torch.einsum("hqk,khd->qhd", weights / total.where(total > 0, 1)[..., None], v)
    return out.float(), total.detach().log().float()


def stacked(results):
    return tuple(map(torch.stack, zip(*results, strict=True)))


def packed(results):
    outs, lses = zip(*results, strict=True)
    return torch.cat(outs), torch.cat(lses, dim=1)


@either_mask
@pytest.mark.parametrize(("queries", "keys", "has_qv"), [(7, 7, False), (2, 9, True), (9, 4, False)])
def test_a_batch_its_lse_and_its_gradients_follow_the_formula(queries, keys, has_qv, options, device):
    both, kv = random(2, 3, queries, heads=HEADS, device=device), random(2, 3, keys, device=device)
    both.requires_grad = kv.requires_grad = True
    q, qv = both[0], both[1] if has_qv else None
    expected = stacked(formula(q[i], *kv[:, i], qv[i] if has_qv else None, **options) for i in range(3))
    out, lse = flash_attn_func(q, *kv, qv=qv, **options, return_attn_probs=True)
    assert_close((lse, flash_attn_func(q, *kv, qv=qv, **options)), expected[::-1], **CLOSE)
    assert_close(with_gradients(out, both, kv), with_gradients(expected[0], both, kv), **CLOSE)
    assert lse.is_contiguous()


@either_mask
def test_a_packed_qkv_may_have_grouped_heads(options):
    grouped, equal = random(2, 5, heads=HEADS + 2 * KV_HEADS), random(2, 5, 3, heads=HEADS)
    expected = stacked(formula(*each.split([HEADS, KV_HEADS, KV_HEADS], dim=1), **options) for each in grouped)
    actual = flash_attn_qkvpacked_func(grouped, num_heads_q=HEADS, **options, return_attn_probs=True)
    assert_close(actual, expected, **CLOSE)
    expected = stacked(formula(*each.unbind(1), **options) for each in equal)
    assert_close(flash_attn_qkvpacked_func(equal, **options), expected[0], **CLOSE)


@either_mask
@pytest.mark.parametrize("used", [{}, {"seqused_k": [3, 0, 2]}, {"seqused_q": [2, 1, 0], "seqused_k": [5, 6, 1]}])
def test_packed_sequences_use_only_their_first_rows_and_keys(used, options, device):
    q_lens, kv_lens = [5, 1, 6], [5, 8, 2]
    q, kv = random(12, heads=HEADS, device=device), random(2, 15, device=device)
    for keys, count in zip(kv.split(kv_lens, dim=1), used.get("seqused_k", kv_lens), strict=True):
        keys[:, count:] = torch.nan
    q.requires_grad = kv.requires_grad = True
    results = []
    for i, (rows, keys) in enumerate(zip(q.split(q_lens), kv.split(kv_lens, dim=1), strict=True)):
        used_q, used_k = used.get("seqused_q", q_lens)[i], used.get("seqused_k", kv_lens)[i]
        results += [formula(rows[:used_q], *keys[:, :used_k], **options), formula(rows[used_q:], *keys[:, :0])]
    expected, used = packed(results), {name: torch.tensor(each, device=device).int() for name, each in used.items()}
    lengths = bounds(q_lens, device), bounds(kv_lens, device), 6, 8
    out, lse = flash_attn_varlen_func(q, *kv, *lengths, **used, **options, return_attn_probs=True)
    assert_close((lse, with_gradients(out, q, kv)), (expected[1], with_gradients(expected[0], q, kv)), **CLOSE)


def test_a_padded_batch_needs_no_bounds():
    q, kv, used = random(2, 3, heads=HEADS), random(2, 2, 6), torch.tensor([4, 6])
    expected = stacked(formula(q[i], *kv[:, i, : used[i]], causal=True) for i in range(2))
    actual = flash_attn_varlen_func(q, *kv, None, None, 3, 6, None, used, causal=True, return_attn_probs=True)
    assert_close(actual, expected, **CLOSE)


def descaled(x, descales):
    """`x` is [..., heads, D], and `descales` are one sequence's."""
    return x.float() * descales.repeat_interleave(x.shape[-2] // KV_HEADS)[:, None]


def test_float8_has_a_descale_for_each_sequence_and_head(device):
    q, kv = random(3, 4, heads=HEADS, device=device).to(E4M3), random(2, 3, 4, device=device).to(E4M3)
    descales = torch.rand(3, 3, KV_HEADS, device=device) + 0.2
    rows = [[descaled(x[i], own[i]) for x, own in zip((q, *kv), descales, strict=True)] for i in range(3)]
    expected = torch.stack([formula(*each, causal=True)[0] for each in rows]).bfloat16()
    assert_close(flash_attn_func(q, *kv, None, True, None, *descales), expected, **ROUGHLY)
    lengths = (bounds([4] * 3, device),) * 2 + (4, 4, None, None)
    actual = flash_attn_varlen_func(q.flatten(0, 1), *kv.flatten(1, 2), *lengths, None, True, None, *descales)
    assert_close(actual, expected.flatten(0, 1), **ROUGHLY)


PAGES = [[7, 1, 4], [0, 9, 3], [2, 8, 5]]
CACHES = {  # the caches' first two sizes, and what says where a sequence's keys are
    "pages": ((10, 4), {"cache_seqlens": [5, 0, 9], "page_table": PAGES}),
    "one length": ((4, 12), {"cache_seqlens": 5}),
    "chosen rows": ((5, 12), {"cache_seqlens": [5, 0, 9], "cache_batch_idx": [4, 0, 2]}),
    "chosen pages": ((10, 4), {"cache_seqlens": [5, 0, 9], "page_table": PAGES, "cache_batch_idx": [2, 0, 1]}),
    "left padding": ((3, 12), {"cache_seqlens": [5, 2, 9], "cache_leftpad": [0, 2, 5]}),
}


def step(cache, queries, new, device="cpu"):
    """The arguments of a call that appends `new` tokens. A list of counts makes packed rows."""
    shape, given = CACHES[cache]
    given = {name: x if isinstance(x, int) else torch.tensor(x, device=device).int() for name, x in given.items()}
    given["k_cache"], given["v_cache"] = random(2, *shape, device=device)
    for names, heads, counts, name in (
        ("q", HEADS, queries, "cu_seqlens_q"),
        ("kv", KV_HEADS, new, "cu_seqlens_k_new"),
    ):
        if isinstance(counts, list):
            given |= {each: random(sum(counts), heads=heads, device=device) for each in names}
            given[name] = bounds(counts, device)
        elif counts:
            given |= {each: random(3, counts, heads=heads, device=device) for each in names}
    return given


def by_formula(given, options):
    """The output, the lse and both caches after a step."""

    def own(name, ends, i):
        return given[name][slice(*given[ends][i : i + 2].tolist()) if ends in given else i].float()

    caches, results = [given[name].float().clone() for name in ("k_cache", "v_cache")], []
    for i in range(3):
        row = int(given.get("cache_batch_idx", range(3))[i])
        pages = given["page_table"][row] if "page_table" in given else [row]
        keys, values = (cache[pages].flatten(0, 1) for cache in caches)
        q, end = own("q", "cu_seqlens_q", i), int(torch.as_tensor(given["cache_seqlens"]).expand(3)[i])
        if "k" in given:
            k, v = (own(name, "cu_seqlens_k_new", i) for name in "kv")
            if "rotary_cos" in given:
                tables, at = (
                    (given["rotary_cos"], given["rotary_sin"], True),
                    int(given.get("rotary_seqlens", [end] * 3)[i]),
                )
                advances = bool({"causal", "window_size", "attention_chunk"} & set(options))
                q = rotated(q, at + torch.arange(len(q)) * advances, *tables)
                k = rotated(k, at + torch.arange(len(k)), *tables).to(given["k_cache"].dtype)
            keys[end : end + len(k)], values[end : end + len(k)] = k, v
            caches[0][pages], caches[1][pages] = (each.unflatten(0, (len(pages), -1)) for each in (keys, values))
            end += len(k)
        seen = slice(int(given.get("cache_leftpad", [0] * 3)[i]), end)
        rows = [
            descaled(x, given[f"{name}_descale"][i]) if f"{name}_descale" in given else x
            for name, x in zip("qkv", (q, keys[seen], values[seen]), strict=True)
        ]
        qv = own("qv", "cu_seqlens_q", i) if "qv" in given else None
        results.append(formula(*rows, qv, sinks=given.get("sinks"), **options))
    return *(packed if "cu_seqlens_q" in given else stacked)(results), *caches


def assert_step_follows_formula(given, options, function=flash_attn_with_kvcache, close=CLOSE):
    expected = by_formula(given, options)
    out, lse, *accumulators = function(**given, **options, return_softmax_lse=True)
    assert_close((out, lse, given["k_cache"].float(), given["v_cache"].float()), expected, **close, check_dtype=False)
    assert (lse.is_contiguous(), [each.numel() for each in accumulators]) == (True, [0, 0])
    assert_close(function(**given, **options).float(), expected[0], **close)
    return out


@either_mask
@pytest.mark.parametrize("cache", CACHES)
def test_a_step_on_a_cache_follows_the_formula(cache, options, device):
    for queries, new in [(1, 0), (1, 1), (2, 3), ([3, 0, 2], 0), ([3, 0, 2], [3, 1, 0]), (2, [0, 2, 1])]:
        given = step(cache, queries, new, device)
        assert_step_follows_formula(given | (angles(device) if new else {}), options)


def test_a_step_may_have_positions_of_its_own_and_sinks(device):
    given = step("pages", [3, 1, 2], [3, 1, 2], device) | angles(device)
    given |= {"rotary_seqlens": torch.tensor([0, 11, 4], device=device), "sinks": torch.randn(HEADS, device=device)}
    assert_step_follows_formula(given, {"causal": True})


def test_mini_sglangs_call_is_one_operator():
    """It gives the bounds of all keys as `cu_seqlens_k_new`, though it appends none."""
    given = step("pages", [2, 0, 3], 0)
    hints = {"sm_margin": 0, "num_splits": 0, "pack_gqa": None, "max_seqlen_q": 3, "ver": 3}
    schedule, ends = get_scheduler_metadata(3, 3, 9, HEADS, KV_HEADS, SIZE, given["cache_seqlens"]), bounds([5, 0, 9])
    with Work() as work:
        out = flash_attn_with_kvcache(**given, **hints, cu_seqlens_k_new=ends, scheduler_metadata=schedule, causal=True)
    assert_close(out, by_formula(given, {"causal": True})[0], **CLOSE)
    assert (work.names, schedule.dtype) == (["opreg::paged_attention"], torch.int32)


@pytest.mark.parametrize("shared", [True, False], ids=["one row for all", "a row for each"])
@pytest.mark.parametrize("query_dtype", [E4M3, torch.bfloat16], ids=str)
def test_a_float8_cache_is_descaled(query_dtype, shared, device):
    for cache, queries, new, rotation in [
        ("pages", [3, 0, 2], [3, 1, 0], {}),
        ("pages", 1, 1, angles(device)),
        ("one length", 2, 0, {}),
    ]:
        given = step(cache, queries, new, device)
        given |= {name: x.to(E4M3) for name, x in given.items() if name in ("k", "v", "k_cache", "v_cache")}
        given["q"] = given["q"].to(query_dtype)
        for name in "qkv" if query_dtype == E4M3 else "kv":
            given[f"{name}_descale"] = (torch.rand(1 if shared else 3, KV_HEADS, device=device) + 0.2).expand(3, -1)
        close = {"rtol": 0.13, "atol": 0.03} if rotation else ROUGHLY  # a key that is rounded twice may move a step
        assert assert_step_follows_formula(given | rotation, {"causal": True}, close=close).dtype == torch.bfloat16


def latent_step(is_one_tensor, device="cpu"):
    given = step("pages", [3, 0, 2], [3, 1, 0], device)
    latent = torch.randn(10, 4, 1, 128 + SIZE, device=device)
    v_cache, k_cache = (each if is_one_tensor else each.clone() for each in latent.split([128, SIZE], dim=-1))
    wide = {"v": torch.randn(4, 1, 128, device=device), "qv": torch.randn(5, HEADS, 128, device=device)}
    return given | wide | {"k": given["k"][:, :1], "k_cache": k_cache, "v_cache": v_cache}


@pytest.mark.parametrize("is_one_tensor", [True, False])
def test_qv_copies_no_latent_cache(is_one_tensor, device):
    given = latent_step(is_one_tensor, device)
    assert_step_follows_formula(given, {"causal": True})
    with Work() as work:
        flash_attn_with_kvcache(**given)
    assert work.names.count("aten::cat") == (1 if is_one_tensor else 2)


def test_values_may_be_a_view_of_the_keys():
    given = step("pages", 2, 2)
    given |= {"v_cache": given["k_cache"][..., :48], "v": given["k"][..., :48]}
    assert_step_follows_formula(given, {"causal": True})


@pytest.mark.parametrize("splits", [1, 2, 5])
def test_the_parts_of_split_keys_combine_to_the_whole(splits, device):
    q, kv = random(2, 3, heads=HEADS, device=device), random(2, 2, 4, device=device)
    expected = stacked(formula(q[i], *kv[:, i]) for i in range(2))
    outs, lses = stacked(stacked(formula(q[i], *part[:, i]) for i in range(2)) for part in kv.tensor_split(splits, 2))
    outs[lses.mT == -torch.inf] = torch.nan  # as in a split that no block has written
    assert_close(flash_attn_combine(outs, lses.mT), (expected[0], expected[1].mT), **CLOSE)
    out = torch.empty_like(q, dtype=torch.half)
    assert flash_attn_combine(outs, lses.mT, out, torch.half)[0] is out
    assert_close(out, expected[0].half(), **CLOSE)


def test_every_function_compiles_whole():
    options = OPTIONS["causal chunks in a window"]

    def every_form(qkv, ends, used):
        rows = qkv.flatten(0, 1).unbind(1)
        out, lse = flash_attn_qkvpacked_func(qkv, **options, return_attn_probs=True)
        varlen = flash_attn_varlen_func(*rows, ends, ends, None, None, used, used, **options)
        return torch.stack([out, varlen.view_as(out)]), flash_attn_combine(out[None], lse.mT[None])[0]

    torch.compiler.reset()
    compiled = torch.compile(every_form, fullgraph=True, backend="aot_eager")
    for tokens in (5, 8):
        qkv = random(3, tokens, 3, heads=HEADS).requires_grad_()
        expected = stacked(formula(*each.unbind(1), **options) for each in qkv)[0]
        both, combined = compiled(qkv, bounds([tokens] * 3), torch.full((3,), tokens))
        assert_close(with_gradients(both, qkv), with_gradients(torch.stack([expected] * 2), qkv), **CLOSE)
        assert_close(combined, expected, **CLOSE)
    assert compiled(qkv, bounds([8] * 3), torch.tensor([8, 9, 8]))[0][1, 1].isnan().all()
    compiled = torch.compile(flash_attn_with_kvcache, fullgraph=True, backend="aot_eager")
    assert_step_follows_formula(step("chosen pages", [3, 0, 2], [3, 1, 0]) | angles(), options, compiled)
    assert_step_follows_formula(latent_step(True), options, compiled)
    given = step("pages", 1, 1)
    given = {name: x.to(E4M3) if x.is_floating_point() else x for name, x in given.items()}
    given |= {"q_descale": torch.rand(1, KV_HEADS).expand(3, -1), "v_descale": torch.rand(1, KV_HEADS).expand(3, -1)}
    assert_step_follows_formula(given, {}, compiled, ROUGHLY)


@pytest.mark.parametrize("cache", CACHES)
def test_no_tensor_is_read_on_the_host(cache):
    """Tensors on the meta device have no values to read."""
    given = step(cache, [2, 0, 3], [2, 0, 3], "meta") | angles("meta")
    q, ends = given["q"], given["cu_seqlens_q"]
    assert flash_attn_with_kvcache(**given, qv=q, attention_chunk=2).shape == q.shape
    q, descale = q.to(E4M3), torch.empty(3, HEADS, device="meta")
    out = flash_attn_varlen_func(q, q, q, ends, ends, ends.max(), ends.max(), ends[1:], ends[1:], k_descale=descale)
    assert out.shape == q.shape


@pytest.mark.gpu
def test_a_packed_step_replays_in_a_cuda_graph_after_its_indices_have_changed():
    given = step("pages", [3, 0, 2], [3, 0, 2], "cuda") | angles("cuda")
    with opreg.registry.use(graph_safe=True):
        flash_attn_with_kvcache(**given, causal=True)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = flash_attn_with_kvcache(**given, causal=True)
    given["cache_seqlens"] += 1
    given["cu_seqlens_q"][1] = given["cu_seqlens_k_new"][1] = 1
    expected = by_formula(given, {"causal": True})[0]
    graph.replay()
    assert_close(out, expected, **CLOSE)


FLOAT8_CACHES = dict(zip(("k_cache", "v_cache"), torch.zeros(2, 10, 4, KV_HEADS, SIZE).to(E4M3), strict=True))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"cache_seqlens": torch.tensor([10, 0, 0])}, "room for 12 keys"),
        ({"page_table": torch.tensor([[0, 10, 0]] * 3)}, "page_table holds 10"),
        ({"cache_batch_idx": torch.tensor([0, 1, 3])}, "cache_batch_idx holds 3"),
        ({"cu_seqlens_q": torch.tensor([1, 3, 3, 5])}, "cu_seqlens_q must rise from 0"),
        ({"cu_seqlens_k_new": torch.tensor([0, 3, 3, 5])}, "cu_seqlens_k_new holds 5"),
        ({"cu_seqlens_k_new": None}, r"must be of shape \[3, S, 2, 64\]"),
        ({"cu_seqlens_q": None}, "q is of shape"),
        ({"q": random(5, heads=3)}, "a multiple of the keys' 2 heads"),
        ({"v": None}, "k, v and cache_seqlens must all be given"),
        ({"rotary_seqlens": torch.tensor([0, 12, 0])} | angles(), "rotary_seqlens plus a token's index holds 12"),
        ({"qv": random(5)}, "qv is of shape"),
        ({"qv": random(5, heads=HEADS).half()}, "qv is torch.float16"),
        ({"k_descale": torch.ones(3, 2)}, "k_descale is given, but must be None"),
        ({"q": random(5, heads=HEADS).to(E4M3)}, "for a float8 q all must be e4m3fn"),
        (FLOAT8_CACHES | {"v_descale": torch.ones(2)}, "v_descale is of shape"),
        (FLOAT8_CACHES | {"v_descale": torch.zeros(3, 2)}, "v_descale is a tensor that holds 0"),
        (FLOAT8_CACHES | {"k_descale": torch.ones(3, 2)}, "k and v are torch.float32"),
        ({"attention_chunk": 2.5}, "attention_chunk is 2.5"),
        ({"sinks": torch.ones(3)}, "sinks must be"),
        ({"ver": 2}, "ver is 2"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_bad_step_is_refused_before_anything_is_written(change, cause):
    given = step("pages", [3, 0, 2], [3, 1, 0]) | change
    before = [given[name].float().clone() for name in ("k_cache", "v_cache")]
    with pytest.raises(InvalidInputError, match=cause):
        flash_attn_with_kvcache(**given)
    assert_close([given[name].float() for name in ("k_cache", "v_cache")], before, rtol=0, atol=0)


def test_a_bad_call_without_a_cache_is_refused_by_name():
    x, ends = random(4), bounds([3, 1])
    for call, cause in [
        (lambda: flash_attn_varlen_func(x, x, x, ends, ends, 3, 3, None, torch.tensor([3, 2])), r"seqused_k\[1\] is 2"),
        (lambda: flash_attn_varlen_func(x, x, x, ends, ends, 3, 3, ends), "seqused_q is of shape"),
        (lambda: flash_attn_varlen_func(x, x, x, ends, ends[1:], 3, 3), "q has 2 sequences, but k has 1"),
        (lambda: flash_attn_func(x[None], x[None], x[None], q_descale=torch.ones(1, 2)), "q_descale is given"),
        (lambda: flash_attn_qkvpacked_func(random(1, 2, heads=5), num_heads_q=2), "num_heads_q=2"),
        (lambda: flash_attn_combine(random(2, 1, 3), torch.zeros(2, 1, 2, 3)), "lse_partial is of shape"),
    ]:
        with pytest.raises(InvalidInputError, match=cause):
            call()


@pytest.mark.parametrize("missing", [-1, 99])
@pytest.mark.parametrize("version", [2, 3])
def test_a_missing_earlier_page_is_refused_before_any_write_unless_no_query_sees_it(version, missing):
    module, name = (opreg.flash_attn, "block_table") if version == 2 else (opreg.flash_attn_interface, "page_table")
    caches, new = torch.zeros(2, 4, 8, 2, 16), torch.ones(3, 2, 2, 2, 16)
    given = {name: torch.tensor([[missing, 1], [2, 3]]), "cache_seqlens": torch.tensor([9, 9]), "causal": True}
    call = partial(module.flash_attn_with_kvcache, new[0], *caches, *new[1:], **given)
    for seeing in ({}, {"window_size": (2, 0)}, {"cache_leftpad": torch.tensor([7, 0])}):
        with pytest.raises(opreg.InvalidInputError, match=f"{name} holds {missing}"):
            call(**seeing)
    assert not caches.any()
    for hiding in ({"window_size": (1, 0)}, {"cache_leftpad": torch.tensor([8, 0])}):
        assert call(**hiding).isfinite().all()
    assert caches.any()
