"""`apply(model, fallback=True)`."""

import copy

import pytest
import torch

import opreg
from engines.tiny import assert_same, batch, pair, transformers


def reported(registry):
    return {why.backend: why.rejected.get("opreg") for why in registry.report() if why.op == "attention"}


def test_a_layer_with_a_bias_runs_on_its_own_attention_and_is_reported(scratch_registry):
    config = transformers.T5Config(vocab_size=100, d_model=64, d_kv=16, d_ff=8, num_layers=1, num_heads=2)
    eager = transformers.T5Model._from_config(config, attn_implementation="eager").eval()
    model, inputs = opreg.transformers.apply(copy.deepcopy(eager), fallback=True), batch("right")
    assert_same([eager, model], lambda model: model(**inputs, decoder_input_ids=inputs["input_ids"])[0])
    assert reported(scratch_registry)["eager T5Attention"] == "has no position_bias"


def test_dropout_is_left_to_eager_only_in_training(scratch_registry):
    eager, model = pair("llama", attention_dropout=0.5, num_hidden_layers=1)
    opreg.transformers.apply(model, fallback=True)
    tokens = batch(None)["input_ids"]
    assert_same([eager, model], lambda model: model(tokens).logits)
    assert list(reported(scratch_registry).values()) == [None]
    assert_same([eager, model], lambda model: torch.manual_seed(0) and model.train()(tokens).logits)
    assert reported(scratch_registry)["eager LlamaAttention"] == "has no dropout"


@pytest.mark.parametrize("is_boolean", [False, True])
def test_a_mask_with_gaps_is_left_to_eager(is_boolean, scratch_registry):
    eager, model = pair("llama")
    tokens, sees = batch(None)["input_ids"], torch.ones(1, 1, 11, 11, dtype=torch.bool).tril()
    sees[..., 6, 2] = False
    additive = torch.where(sees, 0, -torch.inf)
    actual = opreg.transformers.apply(model, fallback=True)(tokens, attention_mask=sees if is_boolean else additive)
    torch.testing.assert_close(actual.logits, eager(tokens, attention_mask=additive).logits, rtol=1e-3, atol=1e-3)
    assert "arbitrary mask" in reported(scratch_registry)["eager LlamaAttention"]
    with pytest.raises(opreg.InvalidInputError, match="arbitrary mask"):
        opreg.transformers.apply(model)(tokens, attention_mask=additive)
