"""Models on opreg under torch.compile(fullgraph=True) and torch.export. `sweep_graphs.py` has the slower cases."""

import pytest
import torch
from torch.testing import assert_close

from engines.graphs import CAUSAL, CLOSE, calls, real_logits, recording_backend
from engines.tiny import PACKINGS, TOKENS, alone, assert_same, batch, pair, transformers
from opreg import InvalidInputError
from opreg.engines.transformers.attention import attend
from opreg.engines.transformers.masks import make_mask


def options_of(call):
    return dict(zip((each.name for each in call.target._schema.arguments), call.args, strict=False))


def test_an_unpadded_graph_attends_by_causal_and_window_and_makes_no_mask():
    compiler = recording_backend()
    models, tokens = pair("gemma2"), batch(None)["input_ids"]
    models[1].compile(fullgraph=True, backend=compiler)
    assert_same(models, lambda model: model(tokens).logits)
    (graph,) = compiler.graphs
    found = [options_of(call) for call in calls(graph, "opreg.attention")]
    assert [(each["causal"], each["window"], each.get("key_range")) for each in found] == [
        (True, 6, None),
        (True, None, None),
    ]
    assert not calls(graph, "masked_fill")


def test_a_graph_reads_a_4d_mask_once_and_refuses_what_it_cannot_express_as_it_runs():
    compiler = recording_backend()
    models, tokens = pair("llama"), batch(None)["input_ids"]
    models[1].compile(fullgraph=True, backend=compiler)
    column = torch.arange(11)
    gap, weak = CAUSAL.clone(), CAUSAL.clamp(min=-1e4).masked_fill(column == 0, -1e4)
    gap[..., 8, 3] = CAUSAL.min()
    with torch.inference_mode():
        for mask in (CAUSAL, CAUSAL.masked_fill((column < 2) | (column == 5), CAUSAL.min())):
            assert_close(*(model(tokens, attention_mask=mask.clone()).logits for model in models), **CLOSE)
        for mask, cause in [(gap, "no arbitrary mask"), (CAUSAL + 1, "no bias"), (weak, "a query that sees no key")]:
            with pytest.raises(InvalidInputError, match=cause):
                models[1](tokens, attention_mask=mask.clone())
    (graph,) = compiler.graphs
    assert len(calls(graph, "checked_key_range")) == 1


@pytest.mark.parametrize("is_changed", [False, True])
def test_a_graph_computes_with_a_mask_that_was_made_outside(is_changed):
    compiler = recording_backend()

    def step(query, mask):
        return attend(torch.nn.Module(), query, query, query, mask)[0], mask[..., 1:] / 2

    sizes = {"batch_size": 3, "q_length": 11, "kv_length": 11, "attention_mask": batch("middle")["attention_mask"] > 0}
    query, masks = torch.randn(3, 1, 11, 64), (make_mask(**sizes), transformers.masking_utils.eager_mask(**sizes))
    for mask in masks if is_changed else ():
        mask.zero_()
    expected = ((query @ query.mT / 8 + masks[1]).softmax(-1) @ query).transpose(1, 2), masks[1][..., 1:] / 2
    assert_close(torch.compile(step, fullgraph=True, backend=compiler)(query, masks[0]), expected, **CLOSE)


def test_an_exported_model_serves_other_padding_and_lengths():
    eager, model = pair("gemma2")
    tokens = {1: torch.export.Dim("tokens", min=2, max=64)}
    sizes = {"input_ids": tokens, "attention_mask": tokens, "use_cache": None}
    program = torch.export.export(model, (), batch(None) | {"use_cache": False}, dynamic_shapes=sizes)
    for padding in ("left", "middle"):
        inputs = {name: x[:, :10] for name, x in batch(padding).items()} | {"use_cache": False}
        assert_same([eager, program.module()], lambda model, inputs=inputs: real_logits(model, inputs))


@pytest.mark.sweep
def test_a_graph_separates_the_sequences_of_each_run_by_cu_seqlens():
    compiler = recording_backend()
    eager, model = pair("stablelm", num_hidden_layers=1)
    compiled = torch.compile(model.model.forward, fullgraph=True, backend=compiler)
    with torch.no_grad():
        compiled(TOKENS, cu_seq_lens_q=torch.tensor([0, 5, 9]))
        assert_close(compiled(TOKENS, **PACKINGS["bounds"])[0], alone(eager.model), **CLOSE)
        with pytest.raises(InvalidInputError, match="must rise from 0"):
            compiled(TOKENS, cu_seq_lens_q=torch.tensor([0, 5, 10]))
    (graph,) = compiler.graphs
    assert [options_of(call).get("key_range") for call in calls(graph, "opreg.attention")] == [None]
    assert not calls(graph, "masked_fill")


@pytest.mark.sweep
@torch.no_grad()
def test_nothing_goes_on_from_a_cache_that_a_graph_packed_by_position_ids():
    eager, model = pair("llama")
    compiled, token = torch.compile(model, fullgraph=True, backend="aot_eager"), torch.tensor([[4]])
    whole, packed = torch.arange(9)[None], PACKINGS["positions"]["position_ids"]
    expected = eager(torch.cat([TOKENS, token], dim=1)).logits[:, -1:]
    for cache in (None, transformers.StaticCache(model.config, 32)):
        filled = compiled(TOKENS, None, whole, cache).past_key_values
        assert_close(model(token, None, torch.tensor([[9]]), filled).logits, expected, **CLOSE)

    with pytest.raises(InvalidInputError, match="this cache holds sequences that were packed"):
        model(token, None, torch.tensor([[6]]), compiled(TOKENS, None, packed).past_key_values)
    with pytest.raises(InvalidInputError, match="a graph that fills a given cache needs cu_seq_lens_q"):
        compiled(TOKENS, None, packed, transformers.StaticCache(model.config, 32))
