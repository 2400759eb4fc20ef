"""Models with the delta rule, against eager."""

import pickle
import sys

import pytest
import torch

import opreg
from engines.tiny import HYBRIDS, PACKINGS, TOKENS, alone, assert_same, batch, pair, transformers
from opreg import InvalidInputError, registry

QWEN = "qwen3_5_text"
GREEDY = {"max_new_tokens": 5, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}


@pytest.fixture
def served(monkeypatch):
    """The token counts of the calls that reach each operator."""
    from opreg.engines.transformers import layers, recurrent

    counts = {"causal_conv1d": [], "gated_delta_rule": [], "gated norm": []}

    def spy(module, name, key, is_counted=lambda options: True):
        def operator(rows, *args, **options):
            result = getattr(opreg, name)(rows, *args, **options)
            counts[key] += [len(rows)] * is_counted(options)
            return result

        monkeypatch.setattr(module, name, operator)

    spy(recurrent, "causal_conv1d", "causal_conv1d")
    spy(recurrent, "gated_delta_rule", "gated_delta_rule")
    spy(layers, "rms_norm", "gated norm", lambda options: "gate" in options)
    return counts


@pytest.mark.parametrize("model_type", HYBRIDS)
def test_generate_on_padded_prompts_gives_eagers_logits(model_type, device, served):
    inputs = batch("left", device)
    assert_same(pair(model_type, device), lambda model: model.generate(**inputs, **GREEDY).logits)
    assert served["causal_conv1d"] == served["gated_delta_rule"] == [33, 3, 3, 3, 3]
    assert len(served["gated norm"]) == 5


@pytest.mark.parametrize("options", [{"num_beams": 2}, {"prompt_lookup_num_tokens": 3}, {"prefill_chunk_size": 4}])
def test_generate_may_reorder_crop_and_extend_the_states(options):
    assert_same(pair(QWEN), lambda model: model.generate(TOKENS, **GREEDY, **options).logits)


@pytest.mark.parametrize("model_type", [QWEN, "kimi_linear"])
def test_the_cache_holds_what_eagers_does(model_type):
    def states(model):
        cache = model(TOKENS[:, :2]).past_key_values
        for tokens in TOKENS[:, 2:].split([5, 1, 1], dim=1):
            model(tokens, None, None, cache)
        return cache.layers[0].conv_states, cache.layers[0].recurrent_states

    assert_same(pair(model_type), states)


def test_an_image_gives_eagers_logits():
    tokens = torch.tensor([[5, 98, 99, 99, 7, 8]])
    image = {"pixel_values": torch.randn(8, 24), "image_grid_thw": torch.tensor([[1, 2, 4]])}
    assert_same(pair("qwen3_5"), lambda model: model(tokens, mm_token_type_ids=(tokens == 99).int(), **image).logits)


@pytest.mark.parametrize("packing", PACKINGS)
@pytest.mark.parametrize("model_type", HYBRIDS)
@torch.no_grad()
def test_packed_sequences_equal_eagers_on_each_alone(model_type, packing):
    eager, model = pair(model_type)
    torch.testing.assert_close(model(TOKENS, **PACKINGS[packing]).logits, alone(eager), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("lengths", [[1, 2], [2, 3, 1, 4]])
@torch.no_grad()
def test_packed_rows_may_be_shorter_than_the_convolution_or_several(lengths):
    eager, model = pair(QWEN)
    tokens, bounds = torch.randint(2, 90, (len(lengths) // 2, sum(lengths[:2]))), torch.tensor([0, *lengths]).cumsum(0)
    expected = torch.cat([eager(each[None]).logits[0] for each in tokens.flatten().split(lengths)])
    torch.testing.assert_close(model(tokens, cu_seq_lens_q=bounds).logits.flatten(0, 1), expected, rtol=1e-3, atol=1e-3)


@torch.no_grad()
def test_a_compiled_model_keeps_packed_sequences_apart():
    eager, model = pair(QWEN)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    found = compiled(TOKENS, **PACKINGS["bounds"], use_cache=False).logits
    torch.testing.assert_close(found, alone(eager), rtol=1e-3, atol=1e-3)
    with pytest.raises(InvalidInputError, match="in a graph, its recurrent layers need cu_seq_lens_q"):
        compiled(TOKENS, **PACKINGS["positions, no cache"])


def test_a_gradient_is_left_to_the_models_code(served):
    def gradients(model):
        with torch.enable_grad():
            return torch.autograd.grad(model(TOKENS, labels=TOKENS).loss, list(model.model.layers[0].parameters()))

    assert_same(pair(QWEN), gradients)
    assert not served["gated_delta_rule"]


def test_packing_is_refused_wherever_the_models_code_would_run():
    model = pair(QWEN)[1]
    with pytest.raises(InvalidInputError, match=r"has no gradient, so it needs torch\.no_grad"):
        model(TOKENS, **PACKINGS["bounds"])
    embeddings = torch.randn(1, 9, 128, requires_grad=True)
    with pytest.raises(InvalidInputError, match="ran code of their own"):
        model.requires_grad_(False)(inputs_embeds=embeddings, **PACKINGS["positions"])


@torch.no_grad()
def test_a_model_that_was_not_switched_keeps_its_own_code(served):
    eager, model = pair(QWEN)
    eager(TOKENS)
    model.set_attn_implementation("eager")
    model(TOKENS)
    assert not any(served.values())


def test_a_strict_config_without_the_operators_leaves_them_to_the_model(scratch_registry, served):
    from engines.tiny import add_plain_backend

    add_plain_backend()
    with registry.use(prefer=["plain"], strict=True):
        assert_same(pair(QWEN), lambda model: model(TOKENS).logits)
    assert not served["gated_delta_rule"]


@torch.no_grad()
def test_a_pickled_model_runs_on_opreg_in_a_process_that_has_switched_none(served, monkeypatch):
    from opreg.engines.transformers import recurrent, subclass

    pickled, file = pickle.dumps(pair(QWEN)[1]), sys.modules[transformers.Qwen3_5ForCausalLM.__module__]
    for name in recurrent.OURS.keys() & vars(file).keys():
        monkeypatch.delattr(getattr(file, name), "forward")
    subclass.subclass.cache_clear()
    pickle.loads(pickled)(TOKENS)
    assert served["gated_delta_rule"] == [9]
