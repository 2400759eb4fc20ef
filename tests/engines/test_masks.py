"""Masks of every shape, against the formula of eager attention: softmax(scores + mask)."""

from unittest.mock import Mock

import pytest
import torch
from torch.nn.functional import pad
from torch.overrides import TorchFunctionMode

from engines.tiny import PACKINGS, TOKENS, add_plain_backend, assert_same, batch, pair, transformers
from opreg import InvalidInputError, registry
from support import needs_torchscript

attention = pytest.importorskip("opreg.engines.transformers.attention")
masks = pytest.importorskip("opreg.engines.transformers.masks")
memo = pytest.importorskip("opreg.engines.transformers.memo")
masking = transformers.masking_utils

LOWEST = torch.finfo(torch.float32).min
ROW, COLUMN = torch.arange(12)[:, None], torch.arange(12)
PATTERNS = {  # and the options that say it without a key_range
    "everything": (COLUMN + ROW >= 0, {"causal": False, "window": None}),
    "causal": (COLUMN <= ROW, {"causal": True, "window": None}),
    "a window": ((COLUMN <= ROW) & (COLUMN > ROW - 4), {"causal": True, "window": 4}),
    "packed sequences": ((COLUMN <= ROW) & (COLUMN // 5 == ROW // 5), None),
    "separate images": (COLUMN // 4 == ROW // 4, None),
    "one token ahead": (COLUMN <= ROW + 1, None),
    "a prefix": ((COLUMN <= ROW) | (COLUMN < 5), None),
    "an image among text": ((COLUMN <= ROW) | ((COLUMN // 4 == 1) & (ROW // 4 == 1)), None),
    "a window on both sides": ((COLUMN - ROW).abs() <= 2, None),
    "the future": (COLUMN >= ROW, None),
}


def additive(sees, hidden=LOWEST):
    return torch.zeros(sees.shape).masked_fill(~sees, hidden)


def assert_is_eager(mask, shape, device="cpu", expected_mask=None):
    """`shape` is (B, queries, keys)."""
    query = torch.randn(shape[0], 4, shape[1], 64, device=device)
    key, value = torch.randn(2, shape[0], 2, shape[2], 64, device=device)
    actual = attention.attend(torch.nn.Module(), query, key, value, mask, scaling=0.1)[0]
    key, value = (x.repeat_interleave(2, dim=1) for x in (key, value))
    scores = query @ key.mT * 0.1 + (mask if expected_mask is None else expected_mask)
    expected = (scores.softmax(-1).nan_to_num() @ value).transpose(1, 2)
    torch.testing.assert_close(actual, expected, rtol=2e-3, atol=2e-3)


@pytest.fixture
def reads(monkeypatch):
    """Counts the masks that are read from their values."""
    monkeypatch.setattr(memo, "read_dense", counted := Mock(wraps=memo.read_dense))
    return counted


@pytest.fixture
def operator(monkeypatch):
    """Keeps the calls of opreg's `attention`."""
    monkeypatch.setattr(attention, "attention", watched := Mock(wraps=attention.attention))
    return watched


@pytest.mark.parametrize("pattern", PATTERNS)
def test_a_common_pattern_is_one_call_with_a_key_range_only_if_it_must(pattern, device, operator):
    sees, rule = PATTERNS[pattern]
    assert_is_eager(additive(sees).to(device)[None, None], (2, 12, 12), device)
    (call,) = operator.call_args_list
    assert "key_range" in call.kwargs if rule is None else call.kwargs.items() >= rule.items()


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_unpadded_generation_needs_no_key_range(cache, operator):
    pair("gemma2")[1].generate(**batch(None), max_new_tokens=3, cache_implementation=cache, disable_compile=True)
    assert operator.call_count == 6
    assert not [call for call in operator.call_args_list if "key_range" in call.kwargs]


@pytest.mark.parametrize("padding", ["left", "right"])
def test_padding_at_either_end_copies_no_key(padding, operator):
    cache = pair("llama")[1](**batch(padding)).past_key_values
    assert operator.call_args.args[1].data_ptr() == cache.layers[-1].keys.data_ptr()


@pytest.mark.parametrize("hidden", [LOWEST, -1e9, -1e4, -torch.inf])
@pytest.mark.parametrize("pattern", PATTERNS)
def test_no_query_of_a_4d_mask_is_taken_for_padding(pattern, hidden):
    is_key = torch.rand(5, 1, 1, 12) < torch.tensor([0, 0.3, 0.6, 0.9, 1]).view(5, 1, 1, 1)
    assert_is_eager(additive(PATTERNS[pattern][0] & is_key, hidden), (5, 12, 12))


@pytest.mark.parametrize(("at_once", "backend"), [(1, "torch"), (2**16, "torch"), (2**16, "plain")])
def test_any_range_for_each_query_is_right(at_once, backend, monkeypatch, scratch_registry):
    add_plain_backend()
    monkeypatch.setattr("opreg.engines.transformers.ranges.ELEMENTS_AT_ONCE", at_once)
    for _ in range(150):
        size, queries, keys = torch.randint(1, 8, (3,)).tolist()
        start, end = torch.randint(-1, 2, (2, size, 1, queries, 1)).cumsum(3) + torch.randint(keys + 1, (2, 1, 1, 1, 1))
        sees = (start // 2 <= COLUMN[:keys]) & (COLUMN[:keys] < end) & (torch.rand(size, 1, 1, keys) < 0.9)
        with registry.use(prefer=backend, strict=True):
            assert_is_eager(additive(sees), (size, queries, keys))


@pytest.mark.parametrize("padding", ["left", "middle", "right"])
def test_padding_is_served_where_only_a_backend_without_key_range_may_run(padding, scratch_registry):
    add_plain_backend()
    inputs = batch(padding) | {"max_new_tokens": 3, "do_sample": False}
    with registry.use(prefer="plain", strict=True):
        assert_same(pair("gemma2"), lambda model: model.generate(**inputs))
    assert "plain" in {why.backend for why in registry.report()}


@pytest.mark.parametrize(
    "function",
    [
        masking.causal_mask_function,
        masking.bidirectional_mask_function,
        masking.sliding_window_causal_mask_function(3),
        masking.sliding_window_bidirectional_mask_function(3),
        masking.sliding_window_causal_mask_function(5),
        masking.chunked_causal_mask_function(3, torch.tensor([0, 1])),
    ],
    ids=["causal", "bidirectional", "window", "two-sided window", "a window other than the stated one", "chunks"],
)
def test_a_mask_function_is_right_at_any_offsets_and_padding(function, monkeypatch):
    monkeypatch.setattr("opreg.engines.transformers.ranges.ELEMENTS_AT_ONCE", 40)
    for trial in range(90):
        queries, keys, q_offset, kv_offset, known = (torch.randint(9, (5,)) + torch.tensor([1, 1, 0, 0, 1])).tolist()
        padding = [None, torch.ones(2, known + 4, dtype=torch.bool), torch.rand(2, known + 4) < 0.7][trial % 3]
        if trial % 5 == 0:  # as a dynamic cache has them
            keys = max(1, q_offset + queries - kv_offset // 3)
        sizes = {
            "batch_size": 2,
            "q_length": queries,
            "kv_length": keys,
            "q_offset": q_offset,
            "kv_offset": kv_offset // 3,
        }
        arguments = sizes | {"mask_function": function, "attention_mask": padding, "local_size": 3}
        mask, expected = masks.make_mask(**arguments), masking.eager_mask(**arguments)
        with registry.use(prefer="torch"):
            assert_is_eager(mask, (2, queries, keys), "cpu", expected)
        assert torch.equal(mask, expected)


def test_a_model_that_computes_with_its_mask_gets_eagers():
    sizes = {"batch_size": 1, "q_length": 5, "kv_length": 5}
    mask, expected = masks.make_mask(**sizes), additive(COLUMN[:5] <= ROW[:5])[None, None]
    assert torch.equal(pad(mask, (2, 0)), pad(expected, (2, 0)))
    assert_is_eager(mask, (1, 5, 5), "cpu", expected)
    mask[..., :2] = 0
    expected[..., :2] = 0
    assert_is_eager(mask, (1, 5, 5), "cpu", expected)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_mask_that_is_moved_to_another_device_is_not_read_again(mode, reads):
    sizes = {"batch_size": 1, "q_length": 5, "kv_length": 5, "attention_mask": COLUMN[None, :5] != 2}
    query = torch.empty(1, 1, 5, 64, device="meta")
    with mode():
        moved = masks.make_mask(**sizes).to("meta")
        assert attention.attend(torch.nn.Module(), query, query, query, moved)[0].is_meta
        assert (moved + 1).is_meta
        assert torch.equal(masks.make_mask(**sizes).double(), masking.eager_mask(**sizes).double())
    assert not reads.called


def test_a_boolean_mask_is_true_where_a_key_is_seen():
    sees = PATTERNS["a window"][0] & (COLUMN > 1)
    assert_is_eager(sees[None, None], (1, 12, 12), "cpu", additive(sees, -torch.inf))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_mask_changed_in_place_is_read_anew_once_for_all_layers(mode, reads):
    models, tokens = pair("llama"), torch.arange(2, 7)[None]
    with mode():
        mask = torch.zeros(1, 1, 5, 5)
        models[1](tokens, attention_mask=mask)
        mask.data.add_(torch.full((5, 5), -torch.inf).triu(1))  # which leaves its version as it was
        assert_same(models, lambda model: model(tokens, attention_mask=mask).logits)
    assert reads.call_count == 2


class HostReads(TorchFunctionMode):
    """Counts what would make the host wait for a GPU."""

    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += function.__name__ in ("tolist", "item", "cpu", "nonzero", "__bool__", "__int__", "__index__")
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("labels", [False, True])
@pytest.mark.parametrize("padding", [None, "left", "middle", "packed"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_only_a_masks_first_layer_reads_on_the_host_and_no_mask_is_made(mode, padding, labels, monkeypatch):
    monkeypatch.setattr(attention, "attention", lambda query, *_, **options: query)  # a CPU's backends do read
    monkeypatch.setattr(masks.LazyMask, "materialize", None)
    inputs = batch(None if padding == "packed" else padding)
    if padding == "packed":
        inputs |= {"attention_mask": None, "position_ids": (torch.arange(11) % 4)[None], "use_cache": False}
    counts = []
    for layers in (2, 6):
        model = pair("gemma2", num_hidden_layers=layers)[1]
        with mode(), HostReads() as host:
            model(**inputs, labels=inputs["input_ids"] if labels else None)
        counts.append(host.count)
    assert 0 < counts[0] == counts[1]


def test_a_mask_that_each_layer_slices_is_read_once_forwards_and_once_backwards(reads):
    model = pair("llama", num_hidden_layers=3)[1].train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    for layer in model.model.layers:
        layer.self_attn.register_forward_pre_hook(
            lambda _, args, given: (args, given | {"attention_mask": given["attention_mask"][..., :6, :6]}),
            with_kwargs=True,
        )
    logits = model(COLUMN[None, :6], additive(COLUMN <= ROW)[None, None]).logits
    assert reads.call_count == 1
    logits.sum().backward()
    assert reads.call_count == 2


@pytest.mark.parametrize("made_by", ["the caller", "transformers"])
@pytest.mark.parametrize("way", ["in a dict", "to the backbone", "to the attention"])
def test_a_mask_is_not_trusted_from_one_pass_to_the_next(way, made_by):
    models, values = pair("qwen3"), additive(COLUMN <= ROW)[None, None]
    mask = values.clone() if made_by == "the caller" else masks.make_mask(batch_size=1, q_length=12, kv_length=12)
    for _ in range(2):
        if way == "to the attention":
            assert_is_eager(mask, (1, 12, 12), "cpu", values)
        else:
            given = {"full_attention": mask} if way == "in a dict" else mask
            actual = models[1].model.forward(COLUMN[None], given)[0]
            torch.testing.assert_close(actual, models[0].model(COLUMN[None], values)[0], rtol=1e-3, atol=1e-3)
        for each in (mask, values):
            each.detach().numpy()[..., 5:, :5] = LOWEST


@pytest.mark.parametrize("packing", ["bounds", "positions", "both"])
@pytest.mark.parametrize("use_cache", [False, True])
def test_packed_causal_sequences_need_no_key_range(packing, use_cache, operator):
    pair("gemma2")[1](TOKENS, **PACKINGS[packing], use_cache=use_cache)
    found = [(call.kwargs["window"], call.kwargs["cu_seqlens_q"].tolist()) for call in operator.call_args_list]
    assert found == [(6, [0, 3, 9]), (None, [0, 3, 9])]


@pytest.mark.parametrize(
    ("mask", "cause"),
    [
        (additive((COLUMN <= ROW) & ((COLUMN < 2) | (COLUMN > ROW - 3))), "no arbitrary mask.*query 5 of sequence 0"),
        (torch.eye(12), "no bias"),
        (torch.ones(12, 12, dtype=torch.long).tril(), "no bias"),
        (torch.full((12, 12), torch.nan), "no bias"),
        (torch.zeros(12, 12, requires_grad=True), "no bias"),
        (torch.zeros(4, 12, 12), "one mask for all heads"),
        (torch.zeros(12, 7), r"is \[1, 1, 12, 7\], but"),
    ],
    ids=["a gap", "a bias", "integers", "NaN", "a trained bias", "a mask for each head", "too few keys"],
)
def test_a_mask_that_it_cannot_express_is_refused(mask, cause):
    with pytest.raises(InvalidInputError, match=cause):
        pair("llama")[1](COLUMN[None], attention_mask=mask.view(1, -1, *mask.shape[-2:]))


@needs_torchscript
@pytest.mark.filterwarnings("ignore")
def test_a_trace_that_would_freeze_the_padding_is_refused():
    model, inputs = pair("llama")[1].requires_grad_(False), batch("left")
    with pytest.raises(InvalidInputError, match="cannot record"):
        torch.jit.trace(lambda *args: model(*args, use_cache=False).logits, tuple(inputs.values()))
